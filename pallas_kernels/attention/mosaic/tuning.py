"""Tile sizes of the Mosaic kernels: measured ones by card and shape, or else the largest that fit.

`benchmarks/gpu_report.py --parts mosaic.sweep --update-table` measures a card and adds it to the table.
"""

import dataclasses
import functools
import json
from pathlib import Path

import numpy as np

from pagejax.pallas_kernels.attention.options import BlockSizes
from pagejax.pallas_kernels.attention.quantize import has_scales, stored_dtype
from pagejax.pallas_kernels.mosaic.machine import ROWS, Machine

Settings = dict[str, int]  # "kv_tokens", "stages" and "per_core"
TableEntry = dict[str, Settings]  # "decode" and "prefill"

TABLE_PATH = Path(__file__).with_name("tuning.json")
MAX_NARROW_DIM = 256  # one warpgroup's registers hold no wider result

_RESERVED_BYTES = 2048  # for barriers, scales, alignment and the driver


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shape:
    """What the tilings depend on, besides the card. Widths are padded ones."""

    group: int  # query heads per KV head
    key_dim: int
    value_dim: int
    cache_dtype: np.dtype
    is_latent: bool = False  # V is the first columns of K

    @property
    def is_wide(self) -> bool:
        """Whether it takes the kernel of `wide.py`."""
        return self.is_latent or self.value_dim > MAX_NARROW_DIM

    @property
    def has_scales(self) -> bool:
        return has_scales(self.cache_dtype)

    @property
    def stored_dtype(self) -> np.dtype:
        return stored_dtype(self.cache_dtype)

    @property
    def key(self) -> str:
        return f"key_dim={self.key_dim} value_dim={self.value_dim} kv_bytes={self.cache_dtype.itemsize}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiling:
    """How one kernel is cut up. It changes the speed and never the result."""

    is_decode: bool  # a warpgroup's rows are one token's heads, and not one head's tokens
    consumers: int  # slabs of an item: two for the kernel of `paired.py`, else one
    q_tokens: int  # of a tile, which all consumers share
    q_heads: int
    kv_tokens: int
    stages: int  # blocks of K and V that shared memory holds
    programs: int

    @property
    def one_wave(self) -> bool:
        return not self.is_decode


def choose_tiling(
    kernel: str, machine: Machine, shape: Shape, sizes: BlockSizes, entry: TableEntry | None = None
) -> Tiling:
    """For "decode" or "prefill": that of `entry`, by default the table's, with `sizes` on top."""
    is_decode, card = kernel == "decode", machine.card
    kv_tokens = sizes.decode_kv if is_decode else sizes.prefill_kv
    shortest = 64 if machine.has_wgmma else 32
    if not shortest <= (kv_tokens or shortest) <= 256 or (sizes.prefill_q or 0) > ROWS:
        raise ValueError(
            f"The mosaic backend needs a decode_kv and a prefill_kv of {shortest} to 256 on this card, "
            f"and a prefill_q of at most {ROWS}, got {sizes}."
        )
    if shape.is_wide:
        return _wide_tiling(is_decode, machine, shape, sizes)
    is_paired = machine.has_wgmma and not is_decode and shape.cache_dtype.itemsize == 2
    consumers = 2 if is_paired and shared_bytes(shape, 2, shortest, 2) <= card.shared_bytes else 1
    if entry is None:
        entry = _table().get(card.kind, {}).get(shape.key, {})
    # Two blocks of scores beside a wide output would not fit in registers.
    longest = 128 if consumers == 2 and shape.value_dim <= 128 else 64
    candidates = [{"kv_tokens": size, "stages": stages} for stages in (2, 1) for size in (longest, shortest)]
    for settings in [entry[kernel]] if kernel in entry and not kv_tokens else candidates:
        block, stages = kv_tokens or settings["kv_tokens"], settings["stages"]
        needed = shared_bytes(shape, consumers, block, stages)
        if needed <= card.shared_bytes:
            break
    else:
        raise ValueError(
            f"Blocks of {block} keys of this size need {needed >> 10} KiB of shared memory in the mosaic "
            f"backend, and the {card.kind} has {card.shared_bytes >> 10}. Lower {kernel}_kv."
        )
    # Registers hold one program of three warpgroups, or two of one.
    per_core = settings.get("per_core", 1 if consumers == 2 else min(card.shared_bytes // needed, 2))
    q_heads = _slab_heads(shape) if is_decode else 1 if shape.group % consumers else consumers
    return Tiling(
        is_decode=is_decode,
        consumers=consumers,
        q_tokens=1 if is_decode else (sizes.prefill_q or ROWS) * consumers // q_heads,
        q_heads=q_heads,
        kv_tokens=block,
        stages=stages,
        programs=card.cores * per_core,
    )


def _wide_tiling(is_decode: bool, machine: Machine, shape: Shape, sizes: BlockSizes) -> Tiling:
    """There is no choice: the queries and two blocks fill the shared memory."""
    if {sizes.decode_kv, sizes.prefill_kv} - {None, ROWS}:
        raise ValueError(
            f"For a latent, and heads over {MAX_NARROW_DIM} wide, the mosaic backend needs a decode_kv and a "
            f"prefill_kv of {ROWS}, got {sizes}."
        )
    # Where one token's heads fill the rows, a prefill loses none to the diagonal or to a short draft.
    is_decode = is_decode or shape.group % ROWS == 0
    return Tiling(
        is_decode=is_decode,
        consumers=1,
        q_tokens=1 if is_decode else sizes.prefill_q or ROWS,
        q_heads=_slab_heads(shape) if is_decode else 1,
        kv_tokens=ROWS,
        stages=2,
        programs=machine.card.cores,
    )


def _slab_heads(shape: Shape) -> int:
    return max(heads for heads in range(1, ROWS + 1) if shape.group % heads == 0)


def shared_bytes(shape: Shape, consumers: int, kv_tokens: int, stages: int) -> int:
    widths, itemsize = shape.key_dim + shape.value_dim, shape.cache_dtype.itemsize
    ring = stages * kv_tokens * widths * itemsize
    widened = 2 * kv_tokens * widths if itemsize == 1 else 0
    queries, staging = (2 * consumers * ROWS * width for width in (shape.key_dim, shape.value_dim + 8))
    return _RESERVED_BYTES + queries + max(ring + widened, staging) + (consumers == 2) * staging


@functools.cache
def _table() -> dict[str, dict[str, TableEntry]]:
    return dict(json.loads(TABLE_PATH.read_text()))
