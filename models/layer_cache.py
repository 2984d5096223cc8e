"""What a layer keeps of the tokens that it has seen. The engine sizes and fills its cache from this alone."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class PagedKV:
    """K and V of every token, in pages."""

    num_kv_heads: int
    head_dim: int
