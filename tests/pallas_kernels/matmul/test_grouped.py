import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pagejax.pallas_kernels import gpu
from pagejax.pallas_kernels.matmul.grouped import grouped_matmul, reference
from tests.pallas_kernels.attention.cases import ON_CPU, needs, on_card

# Empty groups, one group with every row, groups taller than a tile, and rows that belong to no group.
GROUPINGS = [[0, 0, 0, 90, 0, 0], [15] * 6, [1, 0, 33, 2, 0, 40], [0, 1, 0, 0, 0, 0], [0] * 6]


@pytest.mark.parametrize("platform", [None, "cpu", "gpu", "tpu"])
def test_each_row_meets_its_own_groups_matrix(platform):
    random = np.random.RandomState(0)
    x, weights = random.randn(90, 72).astype(np.float32), random.randn(6, 72, 80).astype(np.float32)
    on_gpu = jax.default_backend() == "gpu"
    multiply = jax.jit(functools.partial(grouped_matmul, platform=platform, interpret=not on_gpu))
    for sizes in GROUPINGS:
        live = sum(sizes)
        expected = reference.multiply(x, weights, sizes)
        with_junk = np.where(np.arange(90)[:, None] < live, x, np.nan)
        with jax.default_matmul_precision("highest"):
            out = multiply(with_junk, weights, np.int32(sizes))
        np.testing.assert_allclose(np.asarray(out)[:live], expected, rtol=0, atol=1e-4)


@needs("mosaic")
@pytest.mark.parametrize(
    ("card", "num_rows", "size_in", "size_out"),
    [
        ("h100", 90, 320, 128),
        pytest.param("h100", 600, 320, 256, marks=pytest.mark.slow),  # tall tiles, and the ring goes round
        pytest.param("a100", 600, 320, 192, marks=pytest.mark.slow),
        pytest.param("b200", 3, 64, 64, marks=pytest.mark.slow),
    ],
)
def test_mosaic_is_exact_on_small_integers(card, num_rows, size_in, size_out):
    random = np.random.RandomState(0)
    x, weights = (random.randint(-2, 3, shape) for shape in [(num_rows, size_in), (6, size_in, size_out)])
    multiply = jax.jit(functools.partial(grouped_matmul, platform="gpu", interpret=ON_CPU))
    for grouping in GROUPINGS:
        sizes = np.int32(grouping) * num_rows // 90
        with_junk = np.where(np.arange(num_rows)[:, None] < sizes.sum(), x, np.nan)
        with on_card(card), gpu.attention_backend("mosaic"):
            out = multiply(with_junk.astype(np.float16), weights.astype(np.float16), sizes)
        np.testing.assert_array_equal(np.asarray(out)[: sizes.sum()], reference.multiply(x, weights, sizes))


@pytest.mark.parametrize("dialect", [pytest.param(name, marks=needs(name)) for name in gpu.DIALECTS])
def test_the_product_is_in_the_dialect_of_the_attention_backend(dialect):
    x, weights = jnp.zeros((8, 64), jnp.bfloat16), jnp.zeros((2, 64, 64), jnp.bfloat16)
    with gpu.attention_backend(dialect), on_card("h100"):
        traced = jax.jit(functools.partial(grouped_matmul, platform="gpu")).trace(
            x, weights, np.int32([3, 5])
        )
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    targets = re.findall(r"custom_call @([\w$.]+)", text)
    assert [name for name in gpu.DIALECTS if any(name in target for target in targets)] == [dialect]


@pytest.mark.parametrize("platform", [None, "cpu"])
def test_work_does_not_grow_with_the_number_of_groups(platform):
    """Multiplying each row by every matrix would take 64 times the useful work."""
    shapes = [((512, 128), "float32"), ((64, 128, 128), "float32"), ((64,), "int32")]
    lowered = jax.jit(functools.partial(grouped_matmul, platform=platform)).lower(
        *(jax.ShapeDtypeStruct(*shape) for shape in shapes)
    )
    assert lowered.cost_analysis()["flops"] < 3 * (2 * 512 * 128 * 128)
