"""Tile sizes of the Triton kernels: a measured table by device and shape, and a default for the rest.

`benchmarks/gpu_report.py --parts sweep --update-table` measures a device and adds it to the table.
"""

import dataclasses
import functools
import json
from pathlib import Path

import jax
import numpy as np
from jax.experimental import pallas as pl

from pagejax.pallas_kernels.options import BlockSizes

MIN_DOT_SIDE = 16  # Triton's dot is silently wrong with a shorter side
TABLE_PATH = Path(__file__).with_name("triton_tuning.json")

_MAX_DRAFT_TOKENS = 8
_MAX_DRAFT_ROWS = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiling:
    """How one kernel is cut up. It changes the speed and never the result."""

    q_tokens: int
    kv_tokens: int
    num_warps: int
    num_stages: int
    programs: int = 0  # decode only: how many programs share the live keys
    carry: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shape:
    """What the best tiling depends on, besides the device."""

    group: int  # query heads per KV head
    head_dim: int
    q_dtype: np.dtype
    cache_dtype: np.dtype

    @property
    def key(self) -> str:
        return f"head_dim={pl.next_power_of_2(self.head_dim)} q={self.q_dtype.itemsize}B kv={self.cache_dtype.itemsize}B"


def device_kind() -> str:
    """The device that is being compiled for, which need not be present."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return str((device or jax.devices()[0]).device_kind)


@functools.cache
def _table() -> dict[str, dict[str, dict[str, dict[str, int]]]]:
    return dict(json.loads(TABLE_PATH.read_text()))


def _default(shape: Shape) -> dict[str, dict[str, int]]:
    """Stays within the 99 KiB of shared memory that every card since Ampere has."""
    row_bytes = pl.next_power_of_2(shape.head_dim) * max(shape.q_dtype.itemsize, shape.cache_dtype.itemsize)
    kv_tokens = int(np.clip(16384 // row_bytes, MIN_DOT_SIDE, 64))
    if shape.q_dtype.itemsize == 4:  # no tensor cores: the operands of a dot have to fit in registers
        kv_tokens = min(kv_tokens, 32)
    return {
        "decode": {"kv_tokens": kv_tokens, "num_warps": 4, "num_stages": 3, "programs": 512},
        "prefill": {
            "rows": 32 if shape.q_dtype.itemsize == 4 else 64,
            "kv_tokens": kv_tokens,
            "num_warps": 4,
            "num_stages": 3,
        },
    }


def choose_tilings(
    shape: Shape, sizes: BlockSizes, decode_only: bool, entry: dict[str, dict[str, int]] | None = None
) -> tuple[Tiling, Tiling]:
    """The decode and prefill tilings from `entry`, by default the table's, with the caller's `sizes` on top."""
    for name in ("decode_kv", "prefill_kv"):
        size = getattr(sizes, name)
        if size is not None and (size < MIN_DOT_SIDE or size & (size - 1)):
            raise ValueError(f"The triton backend needs {name} to be a power of two from 16 up, got {size}.")
    entry = _default(shape) | (entry or _table().get(device_kind(), {}).get(shape.key, {}))
    decode, prefill = dict(entry["decode"]), dict(entry["prefill"])
    # A decode tile has rows to spare, so it also serves the few tokens that verify a speculated draft.
    draft_tokens = int(np.clip(_MAX_DRAFT_ROWS // shape.group, 1, _MAX_DRAFT_TOKENS))
    decode["q_tokens"] = 1 if decode_only else draft_tokens
    decode["kv_tokens"] = sizes.decode_kv or decode["kv_tokens"]
    rows = prefill.pop("rows")
    prefill["q_tokens"] = sizes.prefill_q or max(rows // shape.group, 1)
    prefill["kv_tokens"] = sizes.prefill_kv or prefill["kv_tokens"]
    return Tiling(**decode), Tiling(**prefill)
