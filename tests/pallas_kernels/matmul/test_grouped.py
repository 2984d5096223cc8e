import functools

import jax
import numpy as np
import pytest

from pagejax.pallas_kernels.matmul.grouped import grouped_matmul, reference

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


@pytest.mark.parametrize("platform", [None, "cpu"])
def test_work_does_not_grow_with_the_number_of_groups(platform):
    """Multiplying each row by every matrix would take 64 times the useful work."""
    shapes = [((512, 128), "float32"), ((64, 128, 128), "float32"), ((64,), "int32")]
    lowered = jax.jit(functools.partial(grouped_matmul, platform=platform)).lower(
        *(jax.ShapeDtypeStruct(*shape) for shape in shapes)
    )
    assert lowered.cost_analysis()["flops"] < 3 * (2 * 512 * 128 * 128)
