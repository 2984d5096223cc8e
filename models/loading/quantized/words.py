"""Integers of 4 or 8 bits in 32-bit words, lowest first, as GPTQ, AWQ and compressed-tensors pack them.

All three store a number plus 8, or plus 128. Flipping its top bit gives the signed number.
"""

from collections.abc import Callable

import numpy as np

from pagejax.models.loading.quantized.format import Layer, Scheme
from pagejax.models.loading.stored_tensor import Index, StoredTensor
from pagejax.pallas_kernels.matmul.quantized.weight import pack


def bits_of(scheme: Scheme) -> int:
    return 4 if scheme.kind == "int4" else 8


def per_word(scheme: Scheme) -> int:
    return 32 // bits_of(scheme)


def expanded(
    words: StoredTensor, count: int, dtype: str, decode: Callable[[np.ndarray], np.ndarray]
) -> StoredTensor:
    """A matrix of words, of which `decode` makes `count` columns each."""

    def read(index: Index) -> np.ndarray:
        rows, columns = index
        first, skipped = divmod(columns.start, count)
        block = words.read((rows, slice(first, -(-columns.stop // count))))
        decoded = decode(by_rows(block).view(np.uint32))
        return decoded[:, skipped : skipped + columns.stop - columns.start]

    return StoredTensor((words.shape[0], words.shape[1] * count), dtype, read)


def by_rows(block: np.ndarray) -> np.ndarray:
    """A contiguous matrix. NumPy transposes a whole one several times slower, missing the cache."""
    if block.flags.c_contiguous:
        return block
    rows = np.empty(block.shape, block.dtype)
    for column in range(0, block.shape[1], 64):
        rows[:, column : column + 64] = block[:, column : column + 64]
    return rows


def signed(words: np.ndarray, bits: int) -> np.ndarray:
    """int8 [rows, n * 32 / bits] from uint32 [rows, n]."""
    codes = words.view(np.uint8)
    if bits == 4:
        pairs = codes.astype(np.uint16)
        codes = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    return (codes - np.uint8(1 << bits - 1)).view(np.int8)


def values_of(words: StoredTensor, scheme: Scheme, order: StoredTensor | None) -> StoredTensor:
    """A QuantizedWeight's values from words [out, in * bits / 32]."""
    bits, dtype = bits_of(scheme), "U8" if scheme.kind == "int4" else "I8"
    if order is None and bits == 4:
        return expanded(words, 4, dtype, lambda block: block.view(np.uint8) ^ 0x88)
    numbers = expanded(words, per_word(scheme), "I8", lambda block: signed(block, bits))
    if order is None:
        return numbers

    def read(index: Index) -> np.ndarray:  # whole rows: a shard's columns lie all over them
        rows, columns = index
        wanted = order.read((slice(columns.start * 8 // bits, columns.stop * 8 // bits),))
        taken = numbers.read((rows, slice(0, numbers.shape[1]))).take(wanted, axis=1)
        return np.asarray(pack(taken)) if bits == 4 else taken

    return StoredTensor((words.shape[0], words.shape[1] * 4), dtype, read)


def order_of(layer: Layer, suffix: str, scheme: Scheme, shape: tuple[int, int]) -> StoredTensor | None:
    """The permutation that makes each group contiguous, from the tensor that gives each column's group."""
    if not scheme.is_reordered and not layer.has(suffix):
        return None
    stored = layer.pop(suffix, ("I32", "I64"), shape[1:])
    groups, in_order = stored.whole(), np.arange(shape[1]) // scheme.group_in(shape)[1]
    if not scheme.is_reordered and ((groups == in_order).all() or (groups == -1).all()):  # -1 is unset
        return None
    if (np.sort(groups) != in_order).any():
        raise layer.fault(suffix, f"does not put {scheme.group_in(shape)[1]} columns in each group")
    return StoredTensor(shape[1:], "I32", lambda index: np.argsort(stored.whole(), kind="stable")[index])
