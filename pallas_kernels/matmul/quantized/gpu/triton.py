"""The product with a quantised matrix, or with each row's expert, in Pallas's Triton dialect.

As in the Mosaic kernel, a tile is worked out transposed, which puts the few tokens of a decode on the side
that can be short. The two codes of a byte make two matrices, which meet the even and the odd inputs.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu
from jax.typing import DTypeLike

from pagejax.pallas_kernels.matmul.grouped.tiles import plan_tiles
from pagejax.pallas_kernels.matmul.quantized.activations import Rounded
from pagejax.pallas_kernels.matmul.quantized.gpu.tiling import Tiling, shared_inputs
from pagejax.pallas_kernels.matmul.quantized.weight import Kind, QuantizedWeight


def serves(weight: QuantizedWeight) -> bool:
    return all(size % 32 == 0 for size in shared_inputs(weight))


def multiply(
    x: jax.Array | Rounded,
    weight: QuantizedWeight,
    group_sizes: jax.Array | None,
    dtype: DTypeLike,
    interpret: bool,
    tiling: Tiling,
) -> jax.Array:
    (height, width, depth, stages, splits), (size_out, size_in) = tiling, weight.stored_shape[-2:]
    x, x_scales = x if isinstance(x, Rounded) else (x, None)
    operand = x.dtype
    num_rows, num_steps, per_byte = len(x), pl.cdiv(size_in, depth), 2 if weight.is_packed else 1
    plan = None if group_sizes is None else plan_tiles(group_sizes, num_rows, height)[:3]
    # Within a span of a step's inputs, each row has one scale. If a step is one span, its result is scaled.
    span = math.gcd(depth, *shared_inputs(weight))

    def kernel(plan: Any, x: Any, x_scales: Any, values: Any, scales: Any, zeros: Any, out: Any) -> None:
        tile, split = pl.program_id(0), pl.program_id(2)
        dense = 0, tile * height, num_rows - tile * height
        expert, start, length = dense if plan is None else (column[tile] for column in plan)
        rows, is_row = start + jnp.arange(height)[None, :], jnp.arange(height)[None, :] < length
        outputs = pl.program_id(1) * width + jnp.arange(width)[:, None]
        is_output = _within(outputs, width, size_out)

        def of_spans(ref: Any, step: jax.Array) -> jax.Array:
            columns = jnp.minimum(step * depth + jnp.arange(depth // span)[None, :] * span, size_in - 1)
            group = lax.div(outputs, weight.group_shape[0]), lax.div(columns, weight.group_shape[1])
            return plgpu.load(ref.at[expert, *group], mask=is_output, other=0)

        def add(step: jax.Array, total: jax.Array) -> jax.Array:
            inner = step * (depth // per_byte) + jnp.arange(depth // per_byte)
            is_inner = _within(inner, depth // per_byte, size_in // per_byte)
            is_stored, is_input = is_output & is_inner[None, :], is_row & is_inner[:, None]
            stored = plgpu.load(values.at[expert, outputs, inner[None, :]], mask=is_stored, other=0.0)
            scale = _as_float32(of_spans(scales, step))
            if x_scales is None:
                matrices = _widen(stored, weight.kind, operand)
            else:
                matrices = [stored]
                group = lax.div(step * depth, weight.activation_group or size_in)
                scale *= plgpu.load(x_scales.at[rows, group], mask=is_row, other=0)
            product = jnp.zeros_like(total) if span == depth else total
            for place, matrix in enumerate(matrices):
                if zeros is not None:
                    matrix -= _by_column(of_spans(zeros, step), matrix)
                if span < depth:
                    matrix *= _by_column(scale, matrix)
                tokens = plgpu.load(x.at[rows, place, inner[:, None]], mask=is_input, other=0.0)
                product += jnp.dot(matrix, tokens, preferred_element_type=jnp.float32)
            return total + product * scale if span == depth else product

        @pl.when(length > 0)
        def _() -> None:
            first, last = (lax.div(each * num_steps, splits) for each in (split, split + 1))
            total = lax.fori_loop(first, last, add, jnp.zeros((width, height), jnp.float32))
            plgpu.store(out.at[split, rows, outputs], total.astype(out.dtype), mask=is_row & is_output)

    def of_experts(array: jax.Array) -> jax.Array:
        return (array if array.dtype == operand else _loadable(array)).reshape(-1, *array.shape[-2:])

    out = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((splits, num_rows, size_out), dtype if splits == 1 else jnp.float32),
        grid=(pl.cdiv(num_rows, height) if plan is None else len(plan[0]), pl.cdiv(size_out, width), splits),
        compiler_params=plgpu.CompilerParams(num_warps=8 if width * height > 8192 else 4, num_stages=stages),
        interpret=interpret,
        name="quantized_matmul",
    )(
        plan,
        x.reshape(num_rows, -1, per_byte).mT,
        x_scales,
        *jax.tree.map(of_experts, (weight.values, weight.scales, weight.zero_points)),
    )
    return jnp.asarray(functools.reduce(jnp.add, out), dtype)


def _loadable(array: jax.Array) -> jax.Array:
    """8-bit floats that are to be widened go as bytes: Triton has no E8M0, and before Ada no E4M3."""
    is_float8 = array.dtype in (jnp.float8_e4m3fn, jnp.float8_e8m0fnu)
    return lax.bitcast_convert_type(array, jnp.uint8) if is_float8 else array


def _within(indices: jax.Array, block: int, size: int) -> jax.Array:
    return indices < size if size % block else jnp.full(indices.shape, True)


def _by_column(by_span: jax.Array, matrix: jax.Array) -> jax.Array:
    shape = (*by_span.shape, matrix.shape[1] // by_span.shape[1])
    return jnp.broadcast_to(by_span.astype(matrix.dtype)[:, :, None], shape).reshape(matrix.shape)


def _as_float32(scales: jax.Array) -> jax.Array:
    if scales.dtype == jnp.uint8:  # an exponent alone
        return lax.bitcast_convert_type(scales.astype(jnp.int32) << 23, jnp.float32)
    return scales.astype(jnp.float32)


def _widen(stored: jax.Array, kind: Kind, dtype: DTypeLike) -> list[jax.Array]:
    """The numbers at each place of a byte. A conversion from an integer would be slower than the memory."""
    if kind == "int8":
        return [stored.astype(dtype)]
    wide = stored.astype(jnp.int16)
    if kind == "int4":  # in the mantissa of a float whose last bit is worth one, a code counts on from it
        base = 2 ** jnp.finfo(dtype).nmant + 8  # type: ignore[no-untyped-call]
        bits = np.array(base, dtype).view(np.int16)
        return [lax.bitcast_convert_type(code ^ bits, dtype) - base for code in (wide & 15, wide >> 4)]
    # As a float16 with the wrong bias: the sign at the top, and the rest at the low end of the exponent.
    tops, gap, bias = ([wide << 8], 1, 8) if kind == "fp8" else ([wide << 12, wide >> 4 << 12], 3, 14)
    floats = (lax.bitcast_convert_type(top & -0x8000 | (top & 0x7FFF) >> gap, jnp.float16) for top in tops)
    return [(each * 2**bias).astype(jnp.float32).astype(dtype) for each in floats]
