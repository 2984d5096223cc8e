"""The product with a quantised matrix, or with each row's expert, in Pallas Mosaic GPU.

A program is one warpgroup, which works out a tile of the result transposed: `weight @ x.T`. The weight is
then the operand that may come from registers, where it is widened, and the tokens lie on the side that can
be as short as 8. FP8 tokens meet FP8 weights as they are. Both pass through a `ring`, whose barriers are the
only ones.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pagejax.pallas_kernels.matmul.grouped.tiles import plan_tiles
from pagejax.pallas_kernels.matmul.quantized.activations import Rounded
from pagejax.pallas_kernels.matmul.quantized.gpu.tiling import Tiling, shared_inputs
from pagejax.pallas_kernels.matmul.quantized.gpu.widen import BITS, in_widened_order, widen
from pagejax.pallas_kernels.matmul.quantized.weight import QuantizedWeight
from pagejax.pallas_kernels.mosaic import ring
from pagejax.pallas_kernels.mosaic.machine import (
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    ROWS,
    Machine,
    Product,
    Ref,
    in_layout,
    load,
    plgpu,
    store,
    zeros,
)
from pagejax.pallas_kernels.mosaic.rows import copy_rows, staging_buffer

ALIGNMENT = 8  # a copy to swizzled tiles starts at a multiple of their height


def serves(machine: Machine, weight: QuantizedWeight) -> bool:
    size_out, size_in = weight.stored_shape[-2:]
    rows = weight.group_shape[0] if weight.scales.shape[-2] > 1 else ROWS
    # Rounded inputs meet the weight in shared memory, as whole tiles.
    least_group = 32 if weight.activations is None else 128
    return (
        size_out % ROWS == 0
        and (rows == 1 or rows % ROWS == 0)
        and size_in % (least_group if machine.has_tma else 256) == 0
        and all(size % least_group == 0 for size in shared_inputs(weight))
    )


def multiply(
    machine: Machine,
    x: jax.Array | Rounded,
    weight: QuantizedWeight,
    group_sizes: jax.Array | None,
    dtype: DTypeLike,
    tiling: Tiling,
) -> jax.Array:
    (height, width, depth, stages, splits), (size_out, size_in) = tiling, weight.stored_shape[-2:]
    x, x_scales = x if isinstance(x, Rounded) else (in_widened_order(x, weight.kind), None)
    num_rows, num_steps, row_bytes = len(x), pl.cdiv(size_in, depth), depth * BITS[weight.kind] // 8
    padding = max(-num_rows % ALIGNMENT, height - num_rows)
    x = jnp.pad(x, ((0, padding), (0, -size_in % depth)))
    x_scales = None if x_scales is None else jnp.pad(x_scales.T, ((0, 0), (0, padding)))
    plan = None
    if group_sizes is not None:
        plan = jnp.stack(plan_tiles(group_sizes, num_rows, height, ALIGNMENT)[:3], axis=1)
    # Within a span of a step's inputs, each row has one scale.
    span = math.gcd(depth, *shared_inputs(weight))
    parts, spans = range(0, width, ROWS), range(0, depth, span)
    scales_last = x_scales is None and weight.scales.shape[-1] == 1

    def kernel(
        plan: Ref,
        x: Ref,
        x_scales: Ref,
        values: Ref,
        per_group: tuple[Ref, Ref],
        out: Ref,
        *,
        shared: Any,
        landed: Ref,
    ) -> None:
        (x_slots, value_slots), staging = shared
        tile, split = lax.axis_index("tile"), lax.axis_index("split")
        first_output = pl.multiple_of(lax.axis_index("outputs") * width, width)
        first_step, last_step = (lax.div(each * num_steps, splits) for each in (split, split + 1))
        if plan is None:
            expert, start, length = 0, tile * height, lax.min(height, num_rows - tile * height)
        else:
            expert, start, length = (plan[tile, column] for column in range(3))
        first_row = lax.min(start - lax.rem(start, ALIGNMENT), x.shape[0] - height)
        rows = pl.ds(pl.multiple_of(first_row, ALIGNMENT), height)
        matrix_rows = pl.ds(pl.multiple_of(expert * size_out + first_output, width), width)

        def copies(step: jax.Array, slot: jax.Array) -> ring.Copies:
            inputs = pl.ds(pl.multiple_of((first_step + step) * depth, depth), depth)
            stored = pl.ds(pl.multiple_of((first_step + step) * row_bytes, row_bytes), row_bytes)
            return [
                (values.at[matrix_rows, stored], value_slots.at[slot]),
                (x.at[rows, inputs], x_slots.at[slot]),
            ]

        def scales_of(step: jax.Array | int) -> Any:
            """The scales and the zero points of each part and span."""

            def read(part: int, offset: int, ref: Ref) -> jax.Array:
                output, column = first_output + part, (first_step + step) * depth + offset
                return _read_group(ref, weight.group_shape, expert, output, column)

            refs = (None, per_group[1]) if scales_last else per_group
            return [[jax.tree.map(functools.partial(read, p, s), refs) for s in spans] for p in parts]

        def add(step: jax.Array, slot: jax.Array, carry: Any) -> Any:
            totals, scales = carry
            upcoming = scales_of(step + 1)  # under way during the products
            stored, tokens = [value_slots.at[slot, part : part + ROWS] for part in parts], x_slots.at[slot]
            if x_scales is None:
                matrices = [
                    _dequantize(machine, weight, *each, x.dtype) for each in zip(stored, scales, strict=True)
                ]
                products = (
                    Product(*each, tokens, transposed=True) for each in zip(totals, matrices, strict=True)
                )
                return machine.multiply(*products), upcoming
            totals = list(totals)
            for index, offset in enumerate(spans):
                column = (first_step + step) * depth + offset
                group = lax.div(column, weight.activation_group or size_in)
                by_token, inner = load(x_scales.at[group, rows], PER_COLUMN), slice(offset, offset + span)
                for part, matrix in enumerate(stored):
                    product = Product(zeros(ROWS, height), matrix.at[:, inner], tokens.at[:, inner], True)
                    [codes], shape = machine.multiply(product), (ROWS, height)
                    by_output = _spread(_scale(scales[part][index][0], jnp.float32), shape, 0)
                    totals[part] += codes * (by_output * _spread(by_token, shape, 1))
            return totals, upcoming

        @pl.when(length > 0)
        def _() -> None:
            carry = [zeros(ROWS, height) for _ in parts], scales_of(0)
            totals, _ = ring.run(machine, landed, stages, last_step - first_step, copies, add, carry)
            for part, total in zip(parts, totals, strict=True):
                if scales_last:
                    scale = _read_group(per_group[0], weight.group_shape, expert, first_output + part, 0)
                    total *= _spread(_scale(scale, jnp.float32), total.shape, 0)
                _store_transposed(machine, staging.at[:, part : part + ROWS], total)
            destination = out.at[split, :, pl.ds(first_output, width)]
            copy_rows(staging.at[:, :width], start - first_row, destination, start, length)

    part_dtype = dtype if splits == 1 else jnp.float32
    value_slots = machine.operand_buffer((stages, width, row_bytes), weight.values.dtype)
    if size_in % depth:  # TMA fills the last step with zeros, but only of an array that is not cut into tiles
        value_slots = plgpu.SMEM(
            (stages, width, row_bytes), weight.values.dtype, transforms=(plgpu.SwizzleTransform(row_bytes),)
        )
    slots = [machine.operand_buffer((stages, height, depth), x.dtype), value_slots]
    per_group = jax.tree.map(lambda a: a.reshape(-1, *a.shape[-2:]), (weight.scales, weight.zero_points))
    [out] = machine.launch(
        kernel,
        "quantized_matmul",
        {
            "outputs": size_out // width,
            "split": splits,
            "tile": pl.cdiv(num_rows, height) if plan is None else len(plan),
        },
        inputs=(plan, x, x_scales, weight.values.reshape(-1, weight.values.shape[-1]), per_group),
        outputs=[jax.ShapeDtypeStruct((splits, num_rows, size_out), part_dtype)],
        scratch={
            "shared": plgpu.RefUnion(slots, staging_buffer((height, width), part_dtype)),
            "landed": ring.barriers(machine, stages, copies_per_fill=2),
        },
    )
    # Term by term, since XLA fuses that into whatever reads it, and a reduction not always.
    return jnp.asarray(functools.reduce(jnp.add, out), dtype)


def _read_group(
    ref: Ref,
    group_shape: tuple[int, int],
    expert: jax.Array | int,
    output: jax.Array,
    column: jax.Array | int,
) -> jax.Array:
    """A value for each of 64 outputs, or one for all. A column past the end gets the last group's."""
    group = lax.min(lax.div(column, group_shape[1]), ref.shape[2] - 1)
    if group_shape[0] == 1:
        read = load(ref.at[expert, pl.ds(output, ROWS), group], PER_ROW)
    else:
        read = ref[expert, lax.div(output, group_shape[0]), group]
    return lax.bitcast_convert_type(read, jnp.uint8) if ref.dtype == jnp.float8_e8m0fnu else read


def _scale(read: jax.Array, dtype: DTypeLike) -> jax.Array:
    if read.dtype == jnp.uint8:  # an exponent alone
        read = lax.bitcast_convert_type(read.astype(jnp.int32) << 23, jnp.float32)
    return read.astype(dtype)


def _spread(values: jax.Array, shape: tuple[int, ...], axis: int) -> jax.Array:
    return in_layout(lax.broadcast_in_dim(values, shape, (axis,) * values.ndim), MATRIX)


def _dequantize(
    machine: Machine, weight: QuantizedWeight, stored: Ref, scales: list[Any], dtype: DTypeLike
) -> jax.Array:
    numbers, offset = widen(machine, stored, weight.kind, dtype)
    span, pieces = numbers.shape[1] // len(scales), []
    for index, (scale, zero_point) in enumerate(scales):
        piece = numbers[:, index * span : (index + 1) * span]
        if zero_point is not None:
            zero = (zero_point.astype(jnp.int32) + offset).astype(jnp.float32).astype(dtype)
            piece -= _spread(zero, piece.shape, 0)
        elif offset:
            piece -= offset
        pieces.append(piece if scale is None else piece * _spread(_scale(scale, dtype), piece.shape, 0))
    return jnp.concatenate(pieces, axis=1)


def _store_transposed(machine: Machine, ref: Ref, values: jax.Array) -> None:
    values = values.astype(ref.dtype)
    if machine.interpret:
        ref[...] = values.T
    else:
        store(ref.T, in_layout(values, plgpu.Layout.WGMMA_TRANSPOSED))
