"""Rounding a float weight, against NumPy's plain rounding by the largest element."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pagejax.pallas_kernels.matmul.quantized.quantize import SCHEMES, abstract_weight, quantize

WEIGHT = np.random.default_rng(0).standard_t(6, (16, 96)).astype(np.float32)

round_trip = jax.jit(lambda weight, scheme: quantize(weight, scheme).dequantize(), static_argnums=1)


def plainly_rounded(scheme):
    groups = WEIGHT.reshape(-1, 32 if scheme == "int4" else 96)
    largest = np.take_along_axis(groups, abs(groups).argmax(axis=1)[:, None], axis=1)
    scales = largest / {"fp8": 448, "int8": 127, "int4": -8}[scheme]
    scaled = groups / scales
    codes = scaled.astype(jnp.float8_e4m3fn).astype(np.float32) if scheme == "fp8" else np.round(scaled)
    return ((np.minimum(codes, 7) if scheme == "int4" else codes) * scales).reshape(WEIGHT.shape)


def squared_error(found, expected=WEIGHT):
    return np.square(found - expected).sum() / np.square(expected).sum()


@pytest.mark.parametrize(("scheme", "share"), [("fp8", 0.8), ("int8", 1.001), ("int4", 0.95)])
def test_the_error_is_below_that_of_plain_rounding(scheme, share):
    assert squared_error(round_trip(WEIGHT, scheme)) < share * squared_error(plainly_rounded(scheme))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_rows_of_any_size_and_values_that_are_no_numbers(scheme):
    sizes = np.float32([0, 2.0**-80, 2.0**80, *[1] * 13])[:, None]
    wide = np.tile(WEIGHT, 6)  # enough for XLA to hand the maximum to a library
    weight = wide * sizes
    weight[3, 5], weight[4, 5] = np.nan, np.inf
    found, expected = np.asarray(round_trip(weight, scheme)), round_trip(wide, scheme) * sizes
    assert not np.isfinite(found[3:5, 5]).any()  # a trainer that diverged must show
    np.testing.assert_array_equal(np.delete(found, [3, 4], 0), np.delete(expected, [3, 4], 0))


@pytest.mark.parametrize(
    ("kind", "group_shape", "scale_dtype", "zero_points", "most"),
    [
        ("fp8", (5, 40), jnp.float32, False, 0.001),
        ("int4", (1, 40), jnp.float16, True, 0.012),
        ("fp4", (1, 32), jnp.float8_e8m0fnu, False, 0.02),
    ],
)
def test_experts_in_published_forms_with_short_groups(kind, group_shape, scale_dtype, zero_points, most):
    experts = np.stack([WEIGHT.T, 100 * WEIGHT.T[::-1]])
    form = abstract_weight(experts.shape, kind, group_shape, scale_dtype, zero_points=zero_points)
    assert max(map(squared_error, round_trip(experts, form), experts)) < most
