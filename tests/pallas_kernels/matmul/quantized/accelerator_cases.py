"""The forms that published checkpoints have, and problems whose products can be worked out exactly."""

import jax
import jax.numpy as jnp
import numpy as np

from pagejax.pallas_kernels.matmul.grouped import reference
from pagejax.pallas_kernels.matmul.quantized.quantize import abstract_weight

ALL = 1 << 30
FORMS = {  # kind, group shape, the scales' dtype, and the rest
    "int4": ("int4", (1, 128), jnp.bfloat16, {}),
    "awq": ("int4", (1, 64), jnp.float16, {"zero_points": True}),
    "mxfp4": ("fp4", (1, 32), jnp.float8_e8m0fnu, {}),
    "int8": ("int8", (1, ALL), jnp.float32, {}),
    "int8_with_zeros": ("int8", (1, 128), jnp.bfloat16, {"zero_points": True}),
    "w8a8": ("int8", (1, ALL), jnp.bfloat16, {"activations": "int8"}),
    "fp8": ("fp8", (1, ALL), jnp.float32, {"activations": "fp8"}),
    "fp8_static": ("fp8", (ALL, ALL), jnp.float32, {"activations": "fp8", "input_scale": True}),
    "fp8_blocks": ("fp8", (128, 128), jnp.float32, {"activations": "fp8", "activation_group": 128}),
    "fp8_weights_only": ("fp8", (128, 128), jnp.float32, {}),
}
# An empty group, one taller than a tile, edges at odd rows, and rows that belong to no group.
GROUP_SHARES = np.array([0, 1, 21, 3]) / 27


def abstract_problem(form, num_rows, size_in, size_out, experts=0, dtype=jnp.bfloat16):
    """The input, the weight and the groups' sizes."""
    kind, (rows, columns), scale_dtype, rest = FORMS[form]
    shape = (experts, size_in, size_out) if experts else (size_out, size_in)
    group_shape = min(rows, size_out), min(columns, size_in)
    weight = abstract_weight(shape, kind, group_shape, scale_dtype, dtype=np.dtype(dtype), **rest)
    sizes = jax.ShapeDtypeStruct((experts,), jnp.int32) if experts else None
    return jax.ShapeDtypeStruct((num_rows, size_in), dtype), weight, sizes


def check(multiply, form, num_rows, size_in, size_out, *, grouped, rounds, dtype=jnp.bfloat16):
    """Holds `multiply(x, weight, group_sizes)`, which gives float32, to the float64 product.

    The weight has every code, and powers of two as scales, so it is exact in 16 bits. Each input is 2% off
    a value that the weight's scheme can hold, and is expected to be rounded to it if the product `rounds`.
    """
    random = np.random.default_rng(0)
    _, weight, _ = abstract_problem(form, num_rows, size_in, size_out, len(GROUP_SHARES) * grouped, dtype)
    weight = _random_weight(random, weight)
    sizes = np.ceil(GROUP_SHARES * num_rows - 0.5).astype(np.int32) if grouped else np.int32([num_rows])
    rounded, x = _random_input(random, weight, sizes, num_rows)
    x, live = x.astype(dtype), sizes.sum()
    seen = rounded if rounds else x
    floats = np.asarray(jax.jit(lambda weight: weight.dequantize(jnp.float32))(weight))
    floats = floats if grouped else floats.T[None]
    x[live:] = np.nan

    out = np.asarray(multiply(x, weight, sizes if grouped else None))
    assert (out.shape, out.dtype) == ((num_rows, size_out), np.float32)
    error = abs(out[:live] - reference.multiply(seen, floats, sizes))
    # A card's FP8 products are summed with some 14 bits.
    tolerance = 1e-3 if rounds and jax.default_backend() == "gpu" else 1e-5
    assert (error <= tolerance * reference.multiply(abs(seen), abs(floats), sizes)).all()


def _random_weight(random, weight):
    def powers_of_two(like, signs):
        return np.asarray(
            random.choice(signs, like.shape) * 2.0 ** random.integers(-3, 1, like.shape), like.dtype
        )

    codes = random.integers(0, 256, weight.values.shape, np.uint8)
    if weight.kind == "fp8":
        codes[codes & 127 == 127] = 0  # NaN
    limit = 8 if weight.is_packed else 128
    return weight.replace(
        values=codes.view(weight.values.dtype),
        scales=powers_of_two(weight.scales, [1] if weight.kind == "fp4" else [-1, 1]),
        zero_points=jax.tree.map(
            lambda like: random.integers(-limit, limit, like.shape, np.int8), weight.zero_points
        ),
        input_scale=None if weight.input_scale is None else powers_of_two(weight.input_scale, [1]),
    )


def _random_input(random, weight, sizes, num_rows):
    """What it is rounded to, and the input. The first row has one value, so that no error hides in a sum."""
    size_in = weight.stored_shape[-1]
    group = weight.activation_group or size_in
    codes = random.integers(-15, 16, (num_rows, size_in // group, group)).astype(np.float64)
    inputs = 1.02 * codes
    # The peak settles the scale. It comes late, since Hopper cuts each FP8 term to 14 bits of the sum so far.
    peak = group - 5
    codes[..., peak] = inputs[..., peak] = 127 if weight.activations == "int8" else 448
    scales = 2.0 ** random.integers(-3, 1, (*codes.shape[:2], 1))
    if weight.input_scale is not None:
        scales[: sizes.sum()] = np.repeat(weight.input_scale, sizes)[:, None, None]
        inputs[..., peak] *= 2  # beyond the range
    rounded, x = ((each * scales).reshape(num_rows, size_in) for each in (codes, inputs))
    rounded[0, np.arange(size_in) != peak] = x[0, np.arange(size_in) != peak] = 0
    return rounded, x
