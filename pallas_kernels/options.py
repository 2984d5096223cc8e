"""The static options of one attention call."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockSizes:
    """Tile sizes in tokens. They change the speed and never the result; None takes the backend's choice."""

    decode_kv: int | None = None
    prefill_q: int | None = None
    prefill_kv: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionOptions:
    """The keywords of `paged_attention`, checked and with their defaults filled in."""

    scale: float
    sliding_window: int | None
    soft_cap: float | None
    decode_only: bool
    block_sizes: BlockSizes
    interpret: object
