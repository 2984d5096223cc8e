"""Tile sizes of the Triton kernels: a table of measured ones by device and shape, and a default.

`benchmarks/gpu_report.py --parts sweep --update-table` measures a device and adds it to the table.
"""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

import numpy as np
from jax.experimental import pallas as pl

from pagejax.pallas_kernels.attention.options import BlockSizes
from pagejax.pallas_kernels.gpu import current_card

TableEntry = dict[str, dict[str, Any]]  # "decode" and "prefill": fields of `Tiling`, as in `_default_entry`

MIN_DOT_SIDE = 16  # nothing checks that Triton's dot gets no shorter side
TABLE_PATH = Path(__file__).with_name("tuning.json")

_MAX_DRAFT_TOKENS = 8
_MAX_DRAFT_ROWS = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiling:
    """How one kernel is cut up. It changes the speed and never the result."""

    q_tokens: int
    kv_tokens: int
    num_warps: int
    num_stages: int  # page ids take half of them: 3 stages fetch K and V one block ahead, 5 two
    programs: int  # how many programs share the keys, if the tiles alone are too few
    one_wave: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shape:
    """What the tilings depend on, besides the device."""

    group: int  # query heads per KV head
    head_dim: int
    q_dtype: np.dtype
    cache_dtype: np.dtype
    value_dim: int | None = None  # of a latent cache

    @property
    def out_dim(self) -> int:
        return self.value_dim or self.head_dim

    @property
    def key_parts(self) -> list[range]:
        """The columns of K that are multiplied at once. A latent's V is its first part, loaded only once."""
        return [part for part in (range(self.out_dim), range(self.out_dim, self.head_dim)) if part]

    @property
    def is_wide(self) -> bool:
        return self.head_dim > 256

    @property
    def tile_heads(self) -> int:
        """The query heads of a tile: a whole group, unless its results would not fit in registers."""
        most = _wide_rows(self) if self.is_wide else self.group
        return max(heads for heads in range(1, most + 1) if self.group % heads == 0)

    @property
    def key(self) -> str:
        """Shapes with one key compile to tiles of the same size."""
        padded_dim = "+".join(str(pl.next_power_of_2(len(part))) for part in self.key_parts)
        return f"head_dim={padded_dim} q_bytes={self.q_dtype.itemsize} kv_bytes={self.cache_dtype.itemsize}"


def choose_tilings(
    shape: Shape, sizes: BlockSizes, decode_only: bool, entry: TableEntry | None = None
) -> tuple[Tiling, Tiling]:
    """The decode and prefill tilings of `entry`, by default the table's, with the caller's `sizes` on top."""
    for name, size in (("decode_kv", sizes.decode_kv), ("prefill_kv", sizes.prefill_kv)):
        if size is not None and size < MIN_DOT_SIDE:
            raise ValueError(f"The triton backend needs a {name} of at least {MIN_DOT_SIDE}, got {size}.")
    if entry is None:
        entry = _table().get(current_card().kind, {}).get(shape.key, {})
    entry = _default_entry(shape) | entry
    decode, prefill = dict(entry["decode"]), dict(entry["prefill"])
    # Reading the cache hides a few more rows, so decode tiles also serve the tokens of a speculated draft.
    draft_rows = _wide_rows(shape) if shape.is_wide else _MAX_DRAFT_ROWS
    draft_tokens = min(max(draft_rows // shape.tile_heads, 1), _MAX_DRAFT_TOKENS)
    decode["q_tokens"] = 1 if decode_only else draft_tokens
    decode["kv_tokens"] = sizes.decode_kv or decode["kv_tokens"]
    rows = prefill.pop("rows")
    prefill["q_tokens"] = sizes.prefill_q or max(rows // shape.tile_heads, 1)
    prefill["kv_tokens"] = sizes.prefill_kv or prefill["kv_tokens"]
    return Tiling(**decode), Tiling(**prefill, one_wave=True)


@functools.cache
def _table() -> dict[str, dict[str, TableEntry]]:
    return dict(json.loads(TABLE_PATH.read_text()))


def _wide_rows(shape: Shape) -> int:
    """Of a tile whose heads are over 256 wide. Its queries take as much shared memory as so many keys."""
    return 32 if shape.q_dtype.itemsize == 2 and current_card().shared_bytes > 160 << 10 else MIN_DOT_SIDE


def _default_entry(shape: Shape) -> TableEntry:
    """But for wide heads, it stays within the 99 KiB of shared memory that every card since Ampere gives."""
    if shape.is_wide:
        rows, is_float32 = _wide_rows(shape), 4 in (shape.q_dtype.itemsize, shape.cache_dtype.itemsize)
        shared = {
            "kv_tokens": MIN_DOT_SIDE if is_float32 else rows,
            "num_warps": 8,
            "num_stages": 1 if is_float32 else 3,
        }
        return {"decode": shared | {"programs": 256}, "prefill": shared | {"programs": 256, "rows": rows}}
    row_bytes = pl.next_power_of_2(shape.head_dim) * max(shape.q_dtype.itemsize, shape.cache_dtype.itemsize)
    is_float32 = shape.q_dtype.itemsize == 4  # no tensor cores: a dot's operands have to fit in registers
    kv_tokens = 16 if is_float32 else min(16384 // row_bytes, 64)
    shared = {"kv_tokens": kv_tokens, "num_warps": 4, "num_stages": 3}
    return {
        "decode": shared | {"programs": 512},
        "prefill": shared | {"programs": 256, "rows": 32 if is_float32 else 64},
    }
