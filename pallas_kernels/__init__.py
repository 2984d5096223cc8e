"""Paged attention over a ragged batch of prefill chunks and decodes.

cache = new_kv_cache(num_pages, page_size, num_kv_heads, head_dim, jnp.bfloat16)
batch = PagedBatch(page_table, kv_lens, query_starts, num_seqs)
out, cache = paged_attention(q, k, v, cache, batch)
"""

import importlib
from types import ModuleType

from pagejax.pallas_kernels.attention.api import paged_attention
from pagejax.pallas_kernels.attention.batch import PagedBatch
from pagejax.pallas_kernels.attention.cache import KVCache, new_kv_cache
from pagejax.pallas_kernels.attention.options import BlockSizes

__all__ = ["BlockSizes", "KVCache", "PagedBatch", "new_kv_cache", "paged_attention"]


def __getattr__(name: str) -> ModuleType:
    """The first release's docs name `xla_backend`, which was an attribute once a cache had been made."""
    if name != "xla_backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
