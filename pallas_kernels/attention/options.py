"""The static options of one attention call."""

import dataclasses
import math
import numbers


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockSizes:
    """Tile sizes in tokens. They change the speed and never the result; None takes the backend's choice."""

    decode_kv: int | None = None
    prefill_q: int | None = None
    prefill_kv: int | None = None

    def __post_init__(self) -> None:
        for name, size in dataclasses.asdict(self).items():
            if size is not None and not (_is_count(size) and size & (size - 1) == 0):
                raise ValueError(f"The block size {name} must be a power of two or None, got {size!r}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionOptions:
    """The keywords of `paged_attention`, checked and with their defaults filled in."""

    scale: float
    sliding_window: int | None
    soft_cap: float | None
    decode_only: bool
    block_sizes: BlockSizes
    interpret: object

    def __post_init__(self) -> None:
        if not isinstance(self.block_sizes, BlockSizes):
            raise ValueError(f"block_sizes must be a BlockSizes or None, got {self.block_sizes!r}.")
        if not _is_positive(self.scale):
            raise ValueError(f"scale must be a positive Python number or None, got {self.scale!r}.")
        if self.soft_cap is not None and not _is_positive(self.soft_cap):
            raise ValueError(f"soft_cap must be a positive Python number or None, got {self.soft_cap!r}.")
        if self.sliding_window is not None and not _is_count(self.sliding_window):
            raise ValueError(f"sliding_window must be a positive int32 or None, got {self.sliding_window!r}.")


def _is_positive(value: object) -> bool:
    return isinstance(value, numbers.Real) and 0 < float(value) < math.inf


def _is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and 0 < int(value) < 2**31
