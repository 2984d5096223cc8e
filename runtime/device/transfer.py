"""Host arrays on their way to the devices."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

OUT_OF_RANGE = 2**31 - 1
"""The index that padding carries: a scatter drops it."""

Pairs = Sequence[tuple[int, int]]


def shardings_of(abstract: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, abstract)


def to_devices(array: np.ndarray, sharding: NamedSharding) -> Any:
    """An argument for a compiled program. With one process, the call itself makes the transfer."""
    if sharding.is_fully_addressable:
        return array
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def in_chunks(pairs_by_rank: Sequence[Sequence[tuple[int, ...]]], size: int) -> Iterator[np.ndarray]:
    """Cuts each rank's tuples into padded chunks, and yields their columns, each [ranks * size]."""
    for start in range(0, max(map(len, pairs_by_rank), default=0), size):
        chunk = np.full(
            (len(max(pairs_by_rank, key=len)[0]), len(pairs_by_rank), size), OUT_OF_RANGE, np.int32
        )
        for rank, pairs in enumerate(pairs_by_rank):
            if own := pairs[start : start + size]:
                chunk[:, rank, : len(own)] = np.transpose(own)
        yield chunk.reshape(len(chunk), -1)
