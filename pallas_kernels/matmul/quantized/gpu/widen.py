"""Turns stored bytes into the left operand of a tensor-core product, without leaving the registers.

A thread holds a word of 32 bits, and each instruction works on two codes: one in either half of it. The codes
therefore come out in another order than they are stored in. Rather than move them, `in_widened_order` gives
the activations that order too.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic.gpu import utils
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from pagejax.pallas_kernels.matmul.quantized.weight import Kind
from pagejax.pallas_kernels.mosaic.machine import MATRIX, Machine, Ref, plgpu

BITS: dict[Kind, int] = {"fp8": 8, "int8": 8, "int4": 4, "fp4": 4}
_EXPONENT_BITS = {"fp8": 4, "fp4": 2}

# Each of the four threads of a row has every fourth word. MATRIX is the same, for pairs of 16-bit values.
_BYTES = plgpu.Layout.WGMMA_8BIT
_WORDS = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 4), (16, 4), (8, 4), (1,))), warp_dims=(-7,), lane_dims=(-3, -2), vector_dim=-1
)


def in_widened_order(x: jax.Array, kind: Kind) -> jax.Array:
    """Columns move only within runs of 32, so they stay in their groups."""
    return x.reshape(len(x), -1, 8, 16 // BITS[kind]).mT.reshape(x.shape)


def widen(machine: Machine, stored: Ref, kind: Kind, dtype: DTypeLike) -> tuple[jax.Array, float]:
    """The exact numbers that 64 rows of bytes stand for, plus an offset, and that offset."""
    if machine.interpret and kind in _EXPONENT_BITS and dtype != jnp.float16:
        # The smallest codes pass through subnormal numbers, and a CPU flushes those of bfloat16.
        return widen(machine, stored, kind, jnp.float16)[0].astype(dtype), 0
    words, bits, wide = _load_words(machine, stored), BITS[kind], jnp.finfo(dtype)  # type: ignore[no-untyped-call]
    shifts = range(0, 16, bits)

    def operand(pairs: list[jax.Array]) -> jax.Array:
        return _as_operand(machine, pairs, dtype)

    if kind in _EXPONENT_BITS:
        # The sign goes to the top and the rest to the low end of the exponent, which leaves the wrong bias.
        gap = wide.nexp - _EXPONENT_BITS[kind]
        magnitude = _twice((1 << bits - 1) - 1 << 16 - bits - gap)
        tops = [words << 16 - bits - shift for shift in shifts]
        small = operand([top & _twice(0x8000) | top >> gap & magnitude for top in tops])
        return small * 2.0 ** (2 ** (wide.nexp - 1) - 2 ** (_EXPONENT_BITS[kind] - 1)), 0

    # In the mantissa of a float whose last bit is worth one, a code counts on from that float.
    base, sign = 2**wide.nmant, 1 << bits - 1
    base_bits = int(np.array(base, dtype).view(np.uint16))
    codes = [words >> shift for shift in shifts]

    def counted(mask: int, flip: int = 0) -> jax.Array:
        return operand([_mask_and_flip(machine, code, mask, base_bits | flip) for code in codes])

    if bits <= wide.nmant:
        return counted(2 * sign - 1, flip=sign), base + sign
    return counted(sign - 1) - counted(sign), 0  # bfloat16 is a bit short of int8: the sign doubles the base


def _twice(half: int) -> np.int32:
    return np.uint32(half << 16 | half).view(np.int32)


def _mask_and_flip(machine: Machine, words: jax.Array, mask: int, flip: int) -> jax.Array:
    """Both halves' `& mask ^ flip`. Left to itself, ptxas spends an instruction on each constant."""
    if machine.interpret:
        return words & _twice(mask) ^ _twice(flip)
    code = f"lop3.b32 $0, $1, {_twice(mask)}, {_twice(flip)}, (0xf0 & 0xcc) ^ 0xaa;"

    def on_register(register: Any) -> Any:
        word = utils.bitcast(register, register.type.element_type)
        result: Any = llvm.inline_asm(word.type, [word], code, "=r,r")
        return utils.bitcast(result, register.type)

    return _by_register([words], _WORDS, words.shape, jnp.int32, _WORDS, on_register)


def _load_words(machine: Machine, stored: Ref) -> jax.Array:
    rows, size = stored.shape
    if machine.interpret:
        return lax.bitcast_convert_type(stored[...].reshape(rows, -1, 4), jnp.int32)
    return _by_register([plgpu.load(stored, layout=_BYTES)], _BYTES, (rows, size // 4), jnp.int32, _WORDS)


def _as_operand(machine: Machine, pairs: list[jax.Array], dtype: DTypeLike) -> jax.Array:
    """Four words of each array in turn, as eight columns."""
    rows, size = pairs[0].shape
    if machine.interpret:
        joined = jnp.stack([each.reshape(rows, -1, 4) for each in pairs], axis=2)
        return lax.bitcast_convert_type(joined, dtype).reshape(rows, -1)
    return _by_register(pairs, _WORDS, (rows, 2 * size * len(pairs)), dtype, MATRIX)


def _by_register(
    arrays: list[jax.Array],
    layout: Any,
    shape: tuple[int, ...],
    dtype: DTypeLike,
    new_layout: Any,
    change: Callable[[Any], Any] = lambda register: register,
) -> jax.Array:
    """Reads the arrays' registers, a tile of each in turn, as those of another array. That is free."""

    def rename(_: Any, *arrays: Any) -> Any:
        target = new_layout.to_mgpu()
        vector = ir.VectorType.get((target.vector_length,), utils.dtype_to_ir_type(dtype))
        registers = np.stack([array.registers for array in arrays], axis=2)
        registers = np.frompyfunc(lambda each: utils.bitcast(change(each), vector), 1, 1)(registers)
        return type(arrays[0])(
            _registers=registers.reshape(target.registers_shape(shape)),
            _layout=target,
            _is_signed=utils.is_signed(dtype),
        )

    returned = plgpu.ShapeDtypeStruct(shape, dtype, layout=new_layout)
    inlined = plgpu.inline_mgpu(arg_types=(layout,) * len(arrays), return_type=returned)(rename)
    return inlined(*arrays)  # type: ignore[no-any-return]
