"""The GPU's backends at sizes that only a real card can run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pagejax.pallas_kernels import new_kv_cache, paged_attention, selfcheck
from pagejax.pallas_kernels.attention.quantize import FP8
from pagejax.pallas_kernels.gpu import DIALECTS
from tests.pallas_kernels.attention.cases import (
    ON_CPU,
    check,
    make_problem,
    make_sinks,
    needs,
    run,
    skip_if_too_wide,
    without_pages_behind,
)

pytestmark = [
    pytest.mark.skipif(ON_CPU, reason="too large to interpret"),
    pytest.mark.parametrize("backend", [pytest.param(name, marks=needs(name)) for name in DIALECTS]),
]

BF16 = jnp.dtype(jnp.bfloat16)


def assert_repeatable(backend, problem, cache_dtype, **options):
    """A race shows as a difference between runs."""
    first, on_device = check(backend, problem, cache_dtype, **options).out, jax.device_put(problem)
    for _ in range(10):
        assert np.array_equal(run(backend, on_device, cache_dtype, **options).out, first)


@pytest.mark.parametrize("decode_only", [False, True])
@pytest.mark.parametrize(
    ("head_dim", "dtype", "cache_dtype"),
    [
        (128, BF16, BF16),
        (128, BF16, "int8"),
        (64, BF16, BF16),
        (256, "float16", "float16"),
        (256, BF16, "int8"),
        (128, BF16, FP8),
        (64, "float16", FP8),
        (512, BF16, BF16),
        (512, BF16, FP8),
    ],
)
def test_tuned_tiles_at_a_real_size(backend, head_dim, dtype, cache_dtype, decode_only):
    skip_if_too_wide(backend, head_dim)
    lengths = [(700, 1500), (1, 4097), (5, 2050), (300, 300), (1, 1)]
    lengths = [(1, kv_len) for _, kv_len in lengths] if decode_only else lengths
    shapes = {"num_tokens": 8 if decode_only else 1024, "max_pages": 512, "num_pages": 512}
    problem = make_problem(lengths, num_heads=8, head_dim=head_dim, dtype=jnp.dtype(dtype), **shapes)
    check(backend, problem, cache_dtype, decode_only=decode_only)


@pytest.mark.parametrize("decode_only", [False, True])
@pytest.mark.parametrize(("num_heads", "cache_dtype"), [(128, BF16), (16, BF16), (128, FP8), (16, FP8)])
def test_a_latent_at_a_real_size_gives_the_same_bits_every_time(backend, num_heads, cache_dtype, decode_only):
    skip_if_too_wide(backend, 576)
    lengths = [(100, 300), (1, 4097), (5, 2050), *((1, 60 + 7 * i) for i in range(150))]
    lengths = [(1, kv_len) for _, kv_len in lengths] if decode_only else lengths
    shapes = {"head_dim": 576, "num_tokens": 256, "max_seqs": 160, "max_pages": 512, "num_pages": 6400}
    problem = make_problem(lengths, num_heads=num_heads, num_kv_heads=1, dtype=BF16, **shapes)
    assert_repeatable(backend, problem, cache_dtype, value_dim=512, scale=192**-0.5, decode_only=decode_only)


@pytest.mark.parametrize("decode_only", [False, True])
@pytest.mark.parametrize(("sliding_window", "writes"), [(128, True), (None, True), (1024, False)])
def test_sinks_and_freed_pages_at_a_real_size(backend, sliding_window, writes, decode_only):
    """gpt-oss's heads."""
    lengths = [
        (1 if decode_only else new, total) for new, total in [(300, 1500), (1, 9000), (5, 2050), (1, 1)]
    ]
    shapes = {"num_tokens": 8 if decode_only else 512, "max_pages": 1024, "num_pages": 1024}
    problem = make_problem(lengths, num_heads=64, num_kv_heads=8, dtype=BF16, **shapes)
    problem = problem if writes else problem.read_only()
    problem = without_pages_behind(problem, sliding_window) if sliding_window else problem
    check(backend, problem, sinks=make_sinks(64), sliding_window=sliding_window, decode_only=decode_only)


@pytest.mark.parametrize("decode_only", [False, True])
def test_more_heads_on_one_kv_head_than_a_tile_has_rows(backend, decode_only):
    problem = make_problem(
        [(1, 100), (1 if decode_only else 9, 30)], num_heads=72, num_kv_heads=1, dtype=BF16
    )
    check(backend, problem, decode_only=decode_only)


def test_split_chunks_at_a_real_size(backend):
    shapes = {"num_heads": 8, "head_dim": 128, "num_tokens": 128, "max_pages": 512, "num_pages": 1024}
    check(backend, make_problem([(70, 8000), (1, 3000), (20, 2500)], dtype=BF16, **shapes))


@pytest.mark.parametrize(
    ("cache_dtype", "num_pages"), [(BF16, 2**20 + 64), ("int8", 2**20), ("int8", 2**21 + 64)]
)
def test_the_last_pages_of_a_pool_past_32_bit_offsets(backend, cache_dtype, num_pages):
    if jax.devices()[0].memory_stats()["bytes_limit"] < 40e9:
        pytest.skip("needs a card of 40 GB")
    problem = make_problem(dtype=BF16)  # 2**11 elements a page
    first_page = num_pages - len(problem.k_pages)
    page_ids = np.arange(first_page, num_pages)
    batch = problem.batch._replace(page_table=problem.batch.page_table + np.int32(first_page))

    @jax.jit
    def attend(q, k, v, k_pages, v_pages, batch):
        cache = new_kv_cache(num_pages, 16, 2, 64, cache_dtype, backend).write_pages(
            page_ids, k_pages, v_pages
        )
        out, cache = paged_attention(q, k, v, cache, batch)
        return out, *cache.read_pages(page_ids)

    result = selfcheck.Result(*jax.device_get(attend(*problem._replace(batch=batch))))
    selfcheck.verify(problem, result, cache_dtype)


@pytest.mark.parametrize("decode_only", [False, True])
@pytest.mark.parametrize("cache_dtype", [BF16, "int8"])
def test_a_full_card_gives_the_same_bits_every_time(backend, cache_dtype, decode_only):
    """Every program takes several items and reuses its slots."""
    rng = np.random.default_rng(0)
    lengths = [(1 if decode_only else int(rng.integers(1, 60)), int(n)) for n in rng.integers(60, 900, 64)]
    shapes = {"num_tokens": 64 if decode_only else 4096, "max_seqs": 64, "max_pages": 64, "num_pages": 2560}
    problem = make_problem(lengths, num_heads=32, num_kv_heads=8, head_dim=128, dtype=BF16, **shapes)
    assert_repeatable(backend, problem, cache_dtype, decode_only=decode_only)
