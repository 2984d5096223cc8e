"""`paged_attention` alone, compiled for each chip at the shapes that strain it."""

import jax
import pytest
from jax.sharding import SingleDeviceSharding

from tests.compile_check import hlo
from tests.compile_check.kernel_cases import CASES, NUM_PAGES, trace_attention
from tests.compile_check.targets import TARGETS


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_kernel_compiles_and_updates_the_cache_in_place(target, case):
    with target.tracing():
        traced, cache = trace_attention(
            target.backend, SingleDeviceSharding(target.devices()[0]), **CASES[case]
        )
        compiled = traced.lower().compile()
    hlo.assert_updated_in_place(compiled, cache)
    # What the device really holds, the padding of its tiles included, is what the engine budgets for.
    held = compiled.memory_analysis().alias_size_in_bytes
    assert held <= 1.01 * hlo.bytes_per_device(cache)
    if cache.dtype.itemsize == 1:
        width = cache.head_dim * (1 if cache.value_dim else 2)
        in_bfloat16 = NUM_PAGES * cache.page_size * cache.num_kv_heads * width * 2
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
