"""`paged_attention` alone, compiled for each chip at the shapes that strain it."""

import jax
import pytest
from jax.sharding import SingleDeviceSharding

from pagejax.pallas_kernels import PagedBatch, new_kv_cache, paged_attention
from pagejax.pallas_kernels.tpu_backend import MAX_PAGE_TABLE_ENTRIES
from tests.compile_check import hlo
from tests.compile_check.targets import TARGETS

NUM_PAGES = 1021  # a prime, so that no other array has the cache's size
MAX_SEQS = 256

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
}


def compile_attention(
    target, heads, tokens=2048, dtype="bfloat16", cache_dtype=None, page_size=16, max_pages=512, **options
):
    def on_chip(shape, dtype):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=SingleDeviceSharding(target.devices()[0]))

    q_heads, kv_heads, head_dim = heads
    sizes = (NUM_PAGES, page_size, kv_heads, head_dim)
    cache = jax.eval_shape(lambda: new_kv_cache(*sizes, cache_dtype or dtype, target.backend))
    cache = jax.tree.map(lambda buffer: on_chip(buffer.shape, buffer.dtype), cache)
    q, kv = on_chip((tokens, q_heads, head_dim), dtype), on_chip((tokens, kv_heads, head_dim), dtype)
    shapes = ((MAX_SEQS, max_pages), (MAX_SEQS,), (MAX_SEQS + 1,), ())
    batch = PagedBatch(*(on_chip(shape, "int32") for shape in shapes))
    with target.tracing():
        attend = jax.jit(lambda *arrays: paged_attention(*arrays, **options), donate_argnums=3)
        return attend.lower(q, kv, kv, cache, batch).compile(), cache


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_kernel_compiles_and_updates_the_cache_in_place(target, case):
    compiled, cache = compile_attention(target, **CASES[case])
    hlo.assert_updated_in_place(compiled, cache)
    # What the device really holds, the padding of its tiles included, is what the engine budgets for.
    held = compiled.memory_analysis().alias_size_in_bytes
    assert held <= 1.01 * hlo.bytes_per_device(cache)
    if cache.dtype == "int8":
        in_bfloat16 = NUM_PAGES * cache.page_size * cache.num_kv_heads * cache.head_dim * 4
        assert held <= 0.57 * in_bfloat16


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_the_check_sees_a_copy_on_this_chip(target):
    sharding = SingleDeviceSharding(target.devices()[0])
    cache = jax.ShapeDtypeStruct((NUM_PAGES, 16, 8, 128), "bfloat16", sharding=sharding)

    def write_in_another_layout(cache):
        by_head = jax.lax.optimization_barrier(cache.swapaxes(0, 2).reshape(8, -1))
        return by_head.at[:, 7].set(1).reshape(8, 16, NUM_PAGES, 128)[::-1].swapaxes(0, 2)

    with target.tracing():
        compiled = jax.jit(write_in_another_layout, donate_argnums=0).lower(cache).compile()
    with pytest.raises(AssertionError, match="the cache is copied"):
        hlo.assert_updated_in_place(compiled, cache)
