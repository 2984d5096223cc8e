"""Products with a quantised weight on a TPU.

XLA fuses the widening of a dense 8-bit weight into its product. The Pallas kernel serves the rest: a grid
step takes some whole rows of a matrix, and widens them in vector memory. The two codes of a byte make two
matrices, which meet the even and the odd inputs, so that no value changes its lane.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from pagejax.pallas_kernels.matmul.grouped.tiles import plan_tiles, tile_height
from pagejax.pallas_kernels.matmul.quantized import xla
from pagejax.pallas_kernels.matmul.quantized.activations import as_served, round_input
from pagejax.pallas_kernels.matmul.quantized.weight import Kind, QuantizedWeight, spread

_MANY = 512  # rows, from which widening a dense weight once is less work than doing so for each tile
_LANES, _SUBLANES = 128, 32  # of a tile of bytes
_CHUNK = 512  # bytes of a row that are widened at once
_BLOCK_BYTES = 2 << 20  # two blocks of tokens and two of a matrix fit every chip's vector memory
_TRANSPOSED = (((1,), (1,)), ((), ()))


@functools.partial(jax.jit, static_argnames=("dtype", "interpret"))  # so that the layers share one lowering
def multiply(
    x: jax.Array, weight: QuantizedWeight, group_sizes: jax.Array | None, dtype: DTypeLike, interpret: Any
) -> jax.Array | None:
    is_one_group = weight.scales.shape[-1] == 1
    weight = as_served(weight, weight.kind == "int8" and is_one_group and weight.activation_group is None)
    if xla.serves(weight):
        return xla.multiply(x, weight, dtype)
    rows, columns = weight.group_shape
    is_cut = (rows > 1 and rows % _LANES) or (weight.is_packed and columns % 2)
    if (is_cut and not is_one_group) or (group_sizes is None and len(x) >= _MANY):
        return None
    return _by_kernel(x, weight, group_sizes, dtype, interpret)


def _by_kernel(
    x: jax.Array, weight: QuantizedWeight, group_sizes: jax.Array | None, dtype: DTypeLike, interpret: Any
) -> jax.Array:
    x, x_scales = round_input(x, weight, group_sizes) if weight.activations else (x, None)
    if group_sizes is None:
        group_sizes, weight = jnp.int32([len(x)]), jax.tree.map(lambda array: array[None], weight)
    (num_rows, size_in), (_, size_out, row_bytes) = x.shape, weight.values.shape
    per_byte, scales_last = size_in // row_bytes, weight.scales.shape[-1] == 1
    by_row = scales_last or weight.group_shape[0] == 1
    height = _fitting(tile_height(num_rows, len(weight), _SUBLANES), size_in * x.itemsize, _SUBLANES)
    width = _fitting(512 if by_row else _LANES, row_bytes, _LANES)
    # Each tile lies in one block of rows. The groups that share a block follow one another, so it stays put.
    tiles = plan_tiles(group_sizes, num_rows, height, alignment=height)

    def kernel(_: Any, starts: Any, lengths: Any, x: Any, x_scales: Any, values: Any, *rest: Any) -> None:
        scales, zeros, out = rest
        total = jnp.zeros((height, width), jnp.float32 if x_scales is None else jnp.int32)
        for first in range(0, row_bytes, _CHUNK):
            inner = slice(first, min(first + _CHUNK, row_bytes))
            by_byte = functools.partial(_by_byte, inner=inner, group=weight.group_shape[1] // per_byte)
            matrices = [values[:, inner]] if x_scales is not None else _widen(values[:, inner], weight.kind)
            if zeros is not None:
                offsets = by_byte(zeros[...].astype(jnp.int32).astype(x.dtype))
                matrices = [matrix - offsets for matrix in matrices]
            if not scales_last:
                factors = by_byte(_as_float(scales[...]))
                matrices = [matrix * factors for matrix in matrices]
            for place, matrix in enumerate(matrices):
                operands = x[place, :, inner], matrix.astype(x.dtype)
                total += lax.dot_general(*operands, _TRANSPOSED, preferred_element_type=total.dtype)
        total = total.astype(jnp.float32) * (scales[...] if scales_last else 1)
        total *= 1 if x_scales is None else x_scales[...]
        start, length = (column[pl.program_id(1)] for column in (starts, lengths))
        row = lax.broadcasted_iota(jnp.int32, total.shape, 0) - lax.rem(start, height)
        out[...] = jnp.where((row >= 0) & (row < length), total, out[...].astype(jnp.float32)).astype(dtype)

    def block(shape: tuple[int | None, ...], index: Any) -> pl.BlockSpec:
        """`index` takes the expert, the block of rows and the block of outputs."""
        return pl.BlockSpec(shape, lambda j, i, experts, starts, _: index(experts[i], starts[i] // height, j))

    def per_group(array: jax.Array | None) -> tuple[jax.Array | None, pl.BlockSpec | None]:
        if array is None:
            return None, None
        if by_row:
            array = spread(array, (weight.group_shape[0], 1), (size_out, array.shape[-1]))
            return array, block((None, width, array.shape[-1]), lambda e, i, j: (e, j, 0))
        blocks = weight.group_shape[0] // width
        return array[:, :, None], block(
            (None, None, 1, array.shape[-1]), lambda e, i, j: (e, j // blocks, 0, 0)
        )

    if scales_last:
        scales = spread(weight.scales.astype(jnp.float32), weight.group_shape, (size_out, 1))
        scales_input = scales.mT, block((None, 1, width), lambda e, i, j: (e, 0, j))
    inputs, specs = zip(
        (
            x.reshape(num_rows, row_bytes, per_byte).transpose(2, 0, 1),
            block((per_byte, height, row_bytes), lambda e, i, j: (0, i, 0)),
        ),
        (x_scales, None if x_scales is None else block((height, 1), lambda e, i, j: (i, 0))),
        (_loadable(weight.values), block((None, width, row_bytes), lambda e, i, j: (e, j, 0))),
        scales_input if scales_last else per_group(_loadable(weight.scales)),
        per_group(weight.zero_points),
        strict=True,
    )
    return pl.pallas_call(  # type: ignore[no-any-return]
        kernel,
        out_shape=jax.ShapeDtypeStruct((num_rows, size_out), dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(pl.cdiv(size_out, width), jnp.maximum(tiles.num_live, 1)),
            in_specs=specs,
            out_specs=block((height, width), lambda e, i, j: (i, j)),
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=interpret,
        name="quantized_matmul",
    )(tiles.group, jnp.minimum(tiles.start, num_rows - 1), tiles.length, *inputs)


def _fitting(most: int, row_bytes: int, least: int) -> int:
    return max(min(most, pl.next_power_of_2(_BLOCK_BYTES // row_bytes + 1) // 2), least)


def _loadable(array: jax.Array) -> jax.Array:
    """In a type that a TPU's kernel reads. Only float16 costs a pass."""
    if array.dtype in (jnp.uint8, jnp.float8_e8m0fnu):
        return lax.bitcast_convert_type(array, jnp.int8)
    return array.astype(jnp.bfloat16) if array.dtype == jnp.float16 else array


def _as_float(scales: jax.Array) -> jax.Array:
    if scales.dtype != jnp.int8:
        return scales
    exponents = scales.astype(jnp.int32) & 255
    return lax.bitcast_convert_type(exponents << 23, jnp.float32).astype(jnp.bfloat16)


def _by_byte(by_group: jax.Array, inner: slice, group: int) -> jax.Array:
    """Repeats each group's value along the lanes. The matrix unit does that for groups of any size."""
    shape = (by_group.shape[1], inner.stop - inner.start)
    if shape[0] == 1:
        return by_group.astype(jnp.float32)
    groups, columns = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 1))
    place = columns + inner.start - groups * group
    members = jnp.where((place >= 0) & (place < group), 1.0, 0.0).astype(by_group.dtype)
    precision = lax.Precision.HIGHEST if by_group.dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.dot(by_group, members, precision=precision, preferred_element_type=jnp.float32)


def _widen(stored: jax.Array, kind: Kind) -> list[jax.Array]:
    """The float32 numbers at each place of a byte."""
    if kind == "fp8":
        return [stored.astype(jnp.float32)]
    wide = stored.astype(jnp.int32)
    codes = [wide] if kind == "int8" else [wide << 28 >> 28, wide >> 4]
    if kind != "fp4":
        return [code.astype(jnp.float32) for code in codes]

    def e2m1(code: jax.Array) -> jax.Array:
        size = code & 7  # from 2 on, these are a float32's low exponent bits and its first of the mantissa
        bits = jnp.where(size < 2, size * (126 << 23), size + 252 << 22)
        return lax.bitcast_convert_type(bits | code >> 31 << 31, jnp.float32)

    return [e2m1(code) for code in codes]
