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

    @property
    def key(self) -> str:
        """Shapes with one key compile to tiles of the same size."""
        padded_dim = pl.next_power_of_2(self.head_dim)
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
    draft_tokens = min(max(_MAX_DRAFT_ROWS // shape.group, 1), _MAX_DRAFT_TOKENS)
    decode["q_tokens"] = 1 if decode_only else draft_tokens
    decode["kv_tokens"] = sizes.decode_kv or decode["kv_tokens"]
    rows = prefill.pop("rows")
    prefill["q_tokens"] = sizes.prefill_q or max(rows // shape.group, 1)
    prefill["kv_tokens"] = sizes.prefill_kv or prefill["kv_tokens"]
    return Tiling(**decode), Tiling(**prefill, one_wave=True)


@functools.cache
def _table() -> dict[str, dict[str, TableEntry]]:
    return dict(json.loads(TABLE_PATH.read_text()))


def _default_entry(shape: Shape) -> TableEntry:
    """Stays within the 99 KiB of shared memory that every card since Ampere gives a program."""
    row_bytes = pl.next_power_of_2(shape.head_dim) * max(shape.q_dtype.itemsize, shape.cache_dtype.itemsize)
    is_float32 = shape.q_dtype.itemsize == 4  # no tensor cores: a dot's operands have to fit in registers
    kv_tokens = 16 if is_float32 else min(16384 // row_bytes, 64)
    shared = {"kv_tokens": kv_tokens, "num_warps": 4, "num_stages": 3}
    return {
        "decode": shared | {"programs": 512},
        "prefill": shared | {"programs": 256, "rows": 32 if is_float32 else 64},
    }
