"""The C++ products with quantised weights, held to float64 products with the dequantised ones."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pagejax.pallas_kernels.cpu import build
from pagejax.pallas_kernels.matmul.quantized import cpu
from pagejax.pallas_kernels.matmul.quantized.api import quantized_matmul
from pagejax.pallas_kernels.matmul.quantized.weight import QuantizedWeight, num_groups, pack
from tests.pallas_kernels.attention.cases import ON_CPU

E8M0, FP8 = jnp.float8_e8m0fnu, jnp.float8_e4m3fn
FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# Kind, group shape, dtype of the scales, and whether there are zero points.
FORMS = {
    "int8-channel": ("int8", (1, 10**6), jnp.float32, False),
    "int8-group-zeros": ("int8", (1, 20), jnp.float16, True),
    "int8-wide-group-zeros": ("int8", (1, 64), jnp.float32, True),
    "fp8-tensor": ("fp8", (10**6, 10**6), jnp.bfloat16, False),
    "fp8-block": ("fp8", (32, 128), jnp.float32, False),
    "int4-group": ("int4", (1, 32), jnp.bfloat16, False),
    "int4-block-zeros": ("int4", (3, 24), jnp.float16, True),
    "int4-wide-group-zeros": ("int4", (1, 128), jnp.float16, True),
    "int4-word": ("int4", (1, 8), jnp.float32, False),
    "mxfp4": ("fp4", (1, 32), E8M0, False),
}

multiply = jax.jit(quantized_matmul, static_argnames=("platform", "dtype"))


@pytest.fixture(autouse=True)
def _needs_the_kernels():
    if not (ON_CPU and build.is_enabled(build.QUANTIZED)):
        pytest.skip("needs a CPU and a C++ compiler")


def random_weight(shape, kind, group_shape, scale_dtype, has_zero_points, **rest):
    """A weight of random bits, and its elements [..., out, in] as worked out here."""
    rng, groups = np.random.default_rng(shape), num_groups(shape, group_shape)
    limit = 8 if "4" in kind else 128
    codes = rng.integers(-limit, limit, shape).astype(np.int8)
    if kind == "fp8":
        codes = np.where(codes & 127 == 127, 0, codes).astype(np.int8).view(FP8)
    scales = np.exp2(rng.uniform(-4, 0, groups)) * rng.choice([1, 1 if scale_dtype == E8M0 else -1], groups)
    scales = scales.astype(scale_dtype)
    zero_points = rng.integers(-limit, limit, groups).astype(np.int8) if has_zero_points else None
    rows, columns = np.arange(shape[-2])[:, None] // group_shape[0], np.arange(shape[-1]) // group_shape[1]
    floats = FP4_VALUES[codes & 15] if kind == "fp4" else codes.astype(np.float64)
    floats -= zero_points[..., rows, columns] if has_zero_points else 0
    floats *= scales.astype(np.float64)[..., rows, columns]
    values = pack(codes) if "4" in kind else codes
    return QuantizedWeight(
        values=values, scales=scales, zero_points=zero_points, kind=kind, group_shape=group_shape, **rest
    ), floats


def inputs(*shape):
    """Of very unlike sizes, as a model's are: rounding them to a common scale would show."""
    rng = np.random.default_rng(shape)
    return (rng.normal(size=shape) * np.exp(2 * rng.normal(size=shape))).astype(np.float32)


def assert_is_product(out, x, floats):
    """To float32's precision. A 16-bit input may be off by 2**-15 of the largest among its 128 columns."""
    is_16_bit, x = x.dtype.itemsize == 2, np.asarray(x, np.float64)
    largest = np.maximum.reduceat(abs(x), np.arange(0, x.shape[1], 128), axis=1).repeat(128, axis=1)
    slack = 2e-6 * abs(x) + is_16_bit * 2**-15 * largest[:, : x.shape[1]]
    # With a zero point, an element's two terms may be rounded apart, so its own size bounds nothing.
    bound = slack @ (abs(floats) + abs(floats).mean(axis=1, keepdims=True)).T
    np.testing.assert_array_less(abs(np.asarray(out, np.float64) - x @ floats.T), bound + 1e-30)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("form", FORMS)
def test_kernel_multiplies_experts_with_any_number_of_rows(form, dtype):
    """Neither width is whole vectors, tasks or groups. The sizes reach both kernels and every tile."""
    sizes = np.array([1, 0, 2, 3, 4, 5, 6, 7, 8, 137, 1], np.int32)
    weight, floats = random_weight((len(sizes), 101, 296), *FORMS[form])
    x, ends = inputs(sizes.sum() + 2, 296).astype(dtype), sizes.cumsum()
    assert cpu.serves(x, weight)
    out = np.asarray(multiply(x, weight, "cpu", sizes, dtype=jnp.float32))
    for start, end, own in zip(ends - sizes, ends, floats, strict=True):
        assert_is_product(out[start:end], x[start:end], own)


@pytest.mark.parametrize("form", ["int4-group", *(pytest.param(f, marks=pytest.mark.slow) for f in FORMS)])
@pytest.mark.parametrize(("tokens", "shape"), [(1, (1, 8)), (1, (577, 576)), (20, (7, 128))])
def test_kernel_multiplies_dense_weights(form, tokens, shape):
    (weight, floats), x = random_weight(shape, *FORMS[form]), inputs(tokens, shape[1])
    assert "pagejax_quantized" in multiply.lower(x, weight, "cpu").as_text()
    assert_is_product(multiply(x, weight, "cpu"), x, floats)


@pytest.mark.parametrize("tokens", [1, 3])
def test_kernel_reads_every_fp8_and_a_nan_spoils_its_own_row_alone(tokens):
    codes = np.zeros((256, 68), np.uint8)
    codes[np.arange(256), np.arange(256) % 68] = np.arange(256)
    scales = np.ones((1, 1), np.float32)
    weight = QuantizedWeight(values=codes.view(FP8), scales=scales, kind="fp8", group_shape=(256, 68))
    expected = np.arange(256, dtype=np.uint8).view(FP8).astype(np.float32)
    np.testing.assert_array_equal(
        multiply(np.ones((tokens, 68), np.float32), weight, "cpu"), [expected] * tokens
    )


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_kernel_holds_16_bit_inputs_of_any_size_against_the_largest_weights(kind):
    """The sums are as large as they get. Inputs of like sizes are not rounded, and others spoil no row."""
    sizes, least = np.array([4, 4 + 5], np.int32), -128 if kind == "int8" else -8
    codes, scales = np.full((2, 4, 512), least, np.int8), np.ones((2, 4, 1), np.float32)
    weight = QuantizedWeight(
        values=codes if kind == "int8" else pack(codes),
        scales=scales,
        zero_points=np.full(scales.shape, ~least, np.int8),
        kind=kind,
        group_shape=(1, 512),
    )
    x = np.repeat([255.0, -(2.0**-90), 0, 1] * 2 + [2.0**90] * 5, 512).reshape(13, 512)
    x[[0, 4], 1], x[[3, 7], 77], x[8, 500] = 1, np.nan, np.inf
    out = np.asarray(multiply(x.astype(jnp.bfloat16), weight, "cpu", sizes, dtype=jnp.float32))
    is_finite = np.isfinite(x).all(axis=1)
    assert not np.isfinite(out[~is_finite]).any()
    np.testing.assert_allclose(out[is_finite, 0], x[is_finite].sum(axis=1) * (2 * least + 1), rtol=1e-6)


@pytest.mark.parametrize("is_static", [False, True])
def test_kernel_rounds_16_bit_activations_as_the_scheme_says(is_static):
    sizes, static = np.array([1, 0, 13], np.int32), np.float32([0.5, 9, 0.25])
    form = {"activations": "int8", "input_scale": static if is_static else None}
    weight, floats = random_weight((3, 50, 588), *FORMS["int8-channel"], **form)
    x = inputs(14, 588).astype(jnp.bfloat16)
    x[2], x[3, 5] = 0, np.nan
    exact = x.astype(np.float32)
    scales = static.repeat(sizes)[:, None] if is_static else abs(exact).max(axis=1, keepdims=True) / 127
    rounded = np.round(exact / np.maximum(scales, 1e-30)).clip(-128, 127) * scales.astype(np.float64)
    in_16_bits = rounded if build.has_int8_products() else x
    for given, used in [(x, in_16_bits), (exact, exact)]:
        out = np.array(multiply(given, weight, "cpu", sizes, dtype=jnp.float32))
        assert np.isnan(out[3]).all()
        assert_is_product(out[:1], used[:1], floats[0])
        assert_is_product(np.delete(out, [0, 3], axis=0), np.delete(used, [0, 3], axis=0), floats[2])


def test_kernel_survives_group_sizes_of_junk():
    """Every element is 1, so whatever lies outside the arrays would show."""
    values, scales = np.ones((3, 5, 64), np.int8), np.ones((3, 5, 1), np.float32)
    weight = QuantizedWeight(values=values, scales=scales, kind="int8", group_shape=(1, 64))
    junk, rng = np.array([-(2**31), -1, 0, 1, 2, 7, 50, 2**31 - 1], np.int32), np.random.default_rng(0)
    outputs = [multiply(np.ones((9, 64), np.float32), weight, "cpu", rng.choice(junk, 3)) for _ in range(100)]
    assert set(np.unique(outputs)) == {0, 64}


@pytest.mark.parametrize(("kind", "depth", "group"), [("int8", 6, 6), ("int8", 8, 2), ("int4", 24, 12)])
def test_groups_that_cut_a_word_are_left_to_the_reference(kind, depth, group):
    (weight, floats), x = random_weight((4, depth), kind, (1, group), jnp.float32, False), inputs(2, depth)
    assert not cpu.serves(x, weight)
    assert_is_product(multiply(x, weight, "cpu"), x, floats)


def test_arrays_that_do_not_fit_together_never_reach_the_kernel():
    (weight, _), x = random_weight((4, 64), *FORMS["int4-block-zeros"]), inputs(2, 64)
    assert cpu.serves(x, weight) and not cpu.serves(x[:, :32], weight)
    for changes in [
        {"scales": weight.scales[:1]},
        {"zero_points": weight.zero_points[:1]},
        {"zero_points": weight.zero_points.astype(np.int32)},
        {"values": weight.values.astype(np.uint16)},
        {"group_shape": (1, 8)},
    ]:
        assert not cpu.serves(x, weight.replace(**changes))
    experts, _ = random_weight((3, 4, 64), *FORMS["mxfp4"])
    with pytest.raises(ValueError, match="3 experts need as many group sizes"):
        cpu.multiply(x, experts, np.int32([1, 1]))


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 features")
@pytest.mark.parametrize("flag", ["-mno-avx512f", "-mno-avx"])
def test_narrower_vectors(flag, tmp_path):
    variables = {"CXX": f"{os.environ.get('CXX') or 'c++'} {flag}", "XDG_CACHE_HOME": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "test_kernel_", "-m", "not slow"]
    environment = os.environ | variables | {"PAGEJAX_CPU_KERNELS": "on"}
    done = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[3], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
