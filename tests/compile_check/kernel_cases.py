"""The shapes that strain `paged_attention`."""

import jax

from pagejax.pallas_kernels import PagedBatch, new_kv_cache, paged_attention
from pagejax.pallas_kernels.attention.tpu.backend import MAX_PAGE_TABLE_ENTRIES

NUM_PAGES = 1021  # a prime, so that no other array has the cache's size
MAX_SEQS = 256
FP8 = "float8_e4m3fn"

CASES = {
    "9_on_3_of_64": {"heads": (9, 3, 64)},
    "largest_table": {"heads": (32, 8, 128), "max_pages": MAX_PAGE_TABLE_ENTRIES // MAX_SEQS},
    "one_kv_head_large_pages": {"heads": (8, 1, 128), "page_size": 256, "tokens": 8192},
    "no_groups_of_96": {"heads": (32, 32, 96)},
    "one_token_of_80": {"heads": (7, 1, 80), "tokens": 1, "dtype": "float32"},
    "small_pages_of_16": {"heads": (8, 4, 16), "page_size": 8, "tokens": 100, "dtype": "float32"},
    "window_and_cap_of_256": {"heads": (16, 8, 256), "sliding_window": 4096, "soft_cap": 50.0},
    "float32_of_256": {"heads": (8, 4, 256), "dtype": "float32"},
    "decodes": {"heads": (28, 4, 128), "tokens": 256, "decode_only": True},
    "int8_one_kv_head": {"heads": (8, 1, 128), "cache_dtype": "int8"},
    "int8_under_float32": {"heads": (9, 3, 64), "dtype": "float32", "cache_dtype": "int8"},
    "sinks_of_gpt_oss": {"heads": (64, 8, 64), "sliding_window": 128, "has_sinks": True},
    "heads_of_512": {"heads": (32, 4, 512)},
    "float32_of_512": {"heads": (8, 1, 512), "dtype": "float32"},
    "reading_fp8_of_512": {
        "heads": (8, 2, 512),
        "cache_dtype": FP8,
        "writes": False,
        "tokens": 256,
        "decode_only": True,
    },
    "latent": {"heads": (128, 1, 576), "value_dim": 512},
    "fp8_latent_decodes": {
        "heads": (64, 1, 576),
        "value_dim": 512,
        "cache_dtype": FP8,
        "tokens": 256,
        "decode_only": True,
    },
}


def trace_attention(
    backend,
    sharding,
    heads,
    tokens=2048,
    dtype="bfloat16",
    cache_dtype=None,
    page_size=16,
    max_pages=512,
    value_dim=None,
    has_sinks=False,
    writes=True,
    **options,
):
    """The traced call, with its cache donated, and that cache's shapes."""

    def on_chip(shape, dtype):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    q_heads, kv_heads, head_dim = heads
    sizes = (NUM_PAGES, page_size, kv_heads, head_dim)
    cache = jax.eval_shape(lambda: new_kv_cache(*sizes, cache_dtype or dtype, backend, value_dim=value_dim))
    cache = jax.tree.map(lambda buffer: on_chip(buffer.shape, buffer.dtype), cache)
    q, kv = on_chip((tokens, q_heads, head_dim), dtype), on_chip((tokens, kv_heads, head_dim), dtype)
    shapes = ((MAX_SEQS, max_pages), (MAX_SEQS,), (MAX_SEQS + 1,), ())
    batch = PagedBatch(*(on_chip(shape, "int32") for shape in shapes))
    k, sinks = kv if writes else None, on_chip((q_heads,), "float32") if has_sinks else None
    attend = jax.jit(
        lambda *arrays: paged_attention(*arrays[:5], sinks=arrays[5], **options), donate_argnums=3
    )
    return attend.trace(q, k, None if value_dim else k, cache, batch, sinks), cache
