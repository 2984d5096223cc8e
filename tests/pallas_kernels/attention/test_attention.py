"""One suite for all backends: `-k mosaic`, `-k triton`, `-k tpu` or `-k xla` selects one.

On a CPU the Pallas backends are interpreted. On an accelerator its own backends run compiled.
"""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pagejax.pallas_kernels import BlockSizes, new_kv_cache, paged_attention, selfcheck
from pagejax.pallas_kernels.attention.backends import load_backend
from pagejax.pallas_kernels.attention.quantize import FP8, INT8
from pagejax.pallas_kernels.gpu import Card
from tests.pallas_kernels.attention.cases import (
    DECODE_SCENARIOS,
    ON_CPU,
    SCENARIOS,
    TESTED_BACKENDS,
    check,
    interprets,
    make_problem,
    make_sinks,
    needs,
    run,
    served,
    skip_if_too_wide,
    without_pages_behind,
    xla_alone,
)

SMALL_BLOCKS = BlockSizes(decode_kv=128, prefill_q=16, prefill_kv=128)
LONG = {"lengths": [(1, 1100), (40, 700), (1, 3), (18, 18), (1, 513)], "max_pages": 80, "num_pages": 160}
QUICK_ON_EVERY_BACKEND = ("test_decode_only", "test_every_option_at_once")


def pytest_generate_tests(metafunc):
    """The C++ kernel takes no compiling. Any other backend takes seconds for each new shape or option."""
    is_quick = metafunc.function.__name__ in QUICK_ON_EVERY_BACKEND
    backends = [
        pytest.param(name, marks=[needs(name), *[pytest.mark.slow] * (not is_quick and name != "xla")])
        for name in [*TESTED_BACKENDS, *["xla-loops"] * ON_CPU]
    ]
    metafunc.parametrize("backend", backends, indirect=True, scope="module")


@pytest.fixture(scope="module")
def backend(request):
    with xla_alone() if request.param == "xla-loops" else contextlib.nullcontext():
        yield request.param.removesuffix("-loops")


def skip_if_refused(backend, page_size, dtype):
    try:
        new_kv_cache(1, page_size, 2, 64, dtype, backend)
    except ValueError as refusal:
        assert backend != "xla", "the portable backend serves everything"
        pytest.skip(str(refusal))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_ragged_batches(backend, scenario):
    check(backend, make_problem(SCENARIOS[scenario]))


@pytest.mark.parametrize("scenario", DECODE_SCENARIOS)
def test_decode_only(backend, scenario):
    check(backend, make_problem(SCENARIOS[scenario], num_tokens=8), decode_only=True)


@pytest.mark.parametrize("lengths", [SCENARIOS["mixed"], [(1, 600), (0, 9), (30, 420), (3, 3)], []])
def test_every_option_at_once(backend, lengths):
    problem = make_problem(lengths, num_heads=3, num_kv_heads=1, num_tokens=40, max_pages=40, num_pages=72)
    problem.k[0], problem.v[0] = 0, 0  # a scale of zero
    problem.v[1] *= 1e-3  # and one at which FP8 without a scale would keep nothing
    options = {"sliding_window": 300, "scale": 0.3, "soft_cap": 2.0, "sinks": make_sinks(3)}
    check(backend, without_pages_behind(problem, 300), FP8, **options)


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [[(1, 40)], [(0, 5), (1, 17)], []])
def test_batch_of_one_token(backend, lengths):
    check(backend, make_problem(lengths, num_tokens=1))


def test_sizes_that_are_no_power_of_two(backend):
    lengths = [(1, 70), (35, 80), (1, 1)]
    check(backend, make_problem(lengths, num_tokens=37, max_seqs=3, max_pages=5, num_pages=11))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "head_dim", "dtype"),
    [
        (9, 3, 64, "bfloat16"),
        (2, 2, 16, "float32"),
        (7, 1, 80, "float32"),
        (6, 3, 96, "bfloat16"),
        (8, 2, 128, "bfloat16"),
        (20, 1, 32, "float32"),
        (2, 1, 256, "float32"),
    ],
)
def test_head_shapes(backend, num_heads, num_kv_heads, head_dim, dtype):
    heads = {"num_heads": num_heads, "num_kv_heads": num_kv_heads, "head_dim": head_dim}
    check(backend, make_problem(dtype=jnp.dtype(dtype), **heads))


def test_float16(backend):
    if backend == "tpu":
        skip_if_refused(backend, 16, np.float16)
    check(backend, make_problem(dtype=np.float16))


def test_cache_narrower_than_the_queries(backend):
    refused = pytest.raises(ValueError, match="cannot attend float16 queries to a bfloat16 cache")
    with refused if backend == "mosaic" else contextlib.nullcontext():
        check(backend, make_problem(), jnp.bfloat16)


@pytest.mark.parametrize("scenario", ["mixed", "full", "no_sequences"])
def test_int8_cache(backend, scenario):
    problem = make_problem(SCENARIOS[scenario], num_heads=9, num_kv_heads=3)
    problem.k[0], problem.v[0] = 0, 0  # a scale of zero
    check(backend, problem, np.int8)


@pytest.mark.parametrize("cache_dtype", [INT8, FP8], ids=["int8", "fp8"])
def test_8_bit_cache_under_bfloat16_decodes(backend, cache_dtype):
    problem = make_problem(SCENARIOS["decodes"], num_tokens=8, head_dim=128, dtype=jnp.bfloat16)
    check(backend, without_pages_behind(problem, 70), cache_dtype, sliding_window=70, decode_only=True)


@pytest.mark.slow
@pytest.mark.parametrize("page_size", [1, 4, 128])
def test_page_sizes(backend, page_size):
    skip_if_refused(backend, page_size, jnp.bfloat16)
    check(backend, make_problem(page_size=page_size))


@pytest.mark.slow
@pytest.mark.parametrize("sliding_window", [1, 20])
@pytest.mark.parametrize("scenario", ["mixed", "late_chunk", "decodes"])
def test_sliding_window(backend, scenario, sliding_window):
    problem = without_pages_behind(make_problem(SCENARIOS[scenario]), sliding_window)
    check(backend, problem, sliding_window=sliding_window)


def test_pages_behind_the_window_are_never_used_in_a_step_of_decodes(backend):
    problem = make_problem([(1, 37), (1, 120), (1, 65), (1, 99)], num_tokens=4)
    check(backend, without_pages_behind(problem, 3), sliding_window=3, decode_only=True)


@pytest.mark.parametrize(
    ("lengths", "sinks"),
    [
        ([(1, 37), (19, 19), (1, 1)], [-np.inf, 1e4, -1e4, 90]),
        ([(1, 800), (20, 730)], make_sinks(4)),
    ],
    ids=["extreme", "split"],
)
def test_sinks_and_pages_behind_the_window(backend, lengths, sinks):
    """A sink is neither scaled nor capped, and counts once however the keys are split."""
    problem = make_problem(lengths, num_tokens=24, max_seqs=3, max_pages=50, num_pages=100)
    options = {"sinks": np.float32(sinks), "scale": 0.1, "soft_cap": 2.0, "sliding_window": 600}
    check(backend, without_pages_behind(problem, 600), **options)


def test_reading_the_widest_heads_without_writing(backend):
    """As Gemma 4's last layers do."""
    skip_if_too_wide(backend, 512)
    shapes = {"num_heads": 2, "num_kv_heads": 1, "head_dim": 512, "num_tokens": 12, "max_seqs": 3}
    problem = make_problem([(1, 121), (10, 105), (1, 3)], dtype=jnp.bfloat16, **shapes).read_only()
    check(backend, without_pages_behind(problem, 70), sliding_window=70)


@pytest.mark.parametrize("scenario", ["idle_sequences", "no_sequences"])
def test_latent_cache(backend, scenario):
    skip_if_too_wide(backend, 576)
    problem = make_problem(SCENARIOS[scenario], num_heads=3, num_kv_heads=1, head_dim=80, num_tokens=8)
    check(backend, problem, value_dim=64, sinks=make_sinks(3))


@pytest.mark.parametrize(("num_heads", "cache_dtype", "decode_only"), [(128, None, False), (20, FP8, True)])
def test_latent_of_deepseek(backend, num_heads, cache_dtype, decode_only):
    skip_if_too_wide(backend, 576)
    lengths = [(1, 150), (1 if decode_only else 2, 40)]
    shapes = {"num_kv_heads": 1, "head_dim": 576, "num_tokens": 3, "max_seqs": 2, "max_pages": 10}
    problem = make_problem(lengths, num_heads=num_heads, dtype=jnp.bfloat16, num_pages=18, **shapes)
    check(backend, problem, cache_dtype, value_dim=512, scale=192**-0.5, decode_only=decode_only)


def test_a_latent_cache_stores_each_value_once(backend):
    skip_if_too_wide(backend, 576)
    cache = jax.eval_shape(lambda: new_kv_cache(1, 16, 1, 576, jnp.bfloat16, backend, value_dim=512))
    assert sum(buffer.size for buffer in cache.buffers) == 16 * (640 if backend == "tpu" else 576)


def test_scale_and_soft_cap(backend):
    check(backend, make_problem(), scale=0.3, soft_cap=2.0)


@pytest.mark.slow
@pytest.mark.parametrize("sliding_window", [None, 300])
def test_long_contexts_over_many_blocks(backend, sliding_window):
    check(backend, make_problem(**LONG), block_sizes=SMALL_BLOCKS, sliding_window=sliding_window)


def test_one_long_decode(backend):
    problem = make_problem([(1, 4000)], num_tokens=2, max_seqs=2, max_pages=512, num_pages=256)
    check(backend, problem, decode_only=True)


@pytest.mark.parametrize("sign", [1, -1])
def test_scores_beyond_the_range_of_exp(backend, sign):
    problem = make_problem()
    # Every score is exactly +-800, so float32 loses nothing and the usual tolerance holds.
    problem.q[:], problem.k[:] = 10 * sign, 10
    problem.k_pages[~np.isnan(problem.k_pages)] = 10
    check(backend, problem)


def test_shared_prefix_pages(backend):
    problem = make_problem([(1, 40), (10, 42), (1, 33), (3, 70)])
    problem.batch.page_table[1:4, :2] = problem.batch.page_table[0, :2]
    check(backend, problem)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("seq", range(len(SCENARIOS["mixed"])))
def test_one_sequence_cannot_poison_another(backend, seq, poison):
    problem = make_problem()
    clean = run(backend, problem).out
    tokens = np.arange(*problem.batch.query_starts[seq : seq + 2])
    pages = problem.batch.page_table[seq, : -(-problem.batch.kv_lens[seq] // 16)]
    problem.q[tokens] = problem.k[tokens] = problem.v[tokens] = poison
    problem.k_pages[pages] = problem.v_pages[pages] = poison
    poisoned = run(backend, problem).out
    assert not np.isfinite(poisoned[tokens]).any()
    np.testing.assert_allclose(np.delete(poisoned, tokens, 0), np.delete(clean, tokens, 0), 0, 1e-6, False)


@pytest.mark.parametrize("scenario", ["mixed", "no_sequences"])
def test_other_slots_are_left_untouched(backend, scenario):
    problem = make_problem(SCENARIOS[scenario])
    for pages in (problem.k_pages, problem.v_pages):
        unused = np.isnan(pages)
        pages[unused] = np.random.default_rng(1).normal(size=unused.sum())
    check(backend, problem)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0), ("int8", 0.02)])
def test_read_and_write_pages(backend, dtype, tolerance):
    written = np.random.default_rng(0).normal(size=(2, 2, 16, 3, 80)).astype(jnp.bfloat16)

    @jax.jit
    def round_trip(k, v):
        cache = new_kv_cache(5, 16, 3, 80, dtype, backend).write_pages(jnp.array([3, 1]), k, v)
        return jnp.stack(cache.read_pages(jnp.array([3, 1, 2]))).astype(jnp.float32)

    read = np.asarray(round_trip(*written))
    np.testing.assert_allclose(read[:, :2], written.astype(np.float32), rtol=0, atol=tolerance)
    assert not read[:, 2].any()


@pytest.mark.slow
@pytest.mark.parametrize("cache_dtype", ["float32", "int8"])
def test_ranks_and_heads_under_shard_map(backend, cache_dtype, monkeypatch):
    if backend == "mosaic" and ON_CPU:
        # Its interpreter takes another device's barriers for leaks, and Ampere's path has none.
        monkeypatch.setattr(load_backend("mosaic"), "current_card", lambda: Card("A100", (8, 0), cores=1))
    ranks, shards = min(2, jax.device_count()), 2 if jax.device_count() >= 4 else 1
    mesh = Mesh(np.reshape(jax.devices()[: ranks * shards], (ranks, shards)), ("data", "tensor"))
    names = ["mixed", "full"][:ranks]
    problems = [served(backend, make_problem(SCENARIOS[name], num_heads=8, num_kv_heads=4)) for name in names]
    cache_dtype = problems[0].q.dtype if cache_dtype == "float32" else cache_dtype
    page_ids = np.arange(len(problems[0].k_pages))

    def empty():
        return new_kv_cache(len(page_ids), 16, 4 // shards, 64, cache_dtype, backend)

    def fill(k_pages, v_pages):
        return empty().write_pages(page_ids, k_pages[0], v_pages[0])

    def attend(q, k, v, cache, batch):
        q, k, v, batch = jax.tree.map(lambda x: x[0], (q, k, v, batch))
        out, cache = paged_attention(q, k, v, cache, batch, interpret=interprets(backend))
        return out[None], cache

    def read(cache):
        return tuple(pages[None] for pages in cache.read_pages(page_ids))

    def sharded(f, in_specs, out_specs):
        return jax.jit(jax.shard_map(f, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False))

    tokens, pages = P("data", None, "tensor"), P("data", None, None, "tensor")
    spec = jax.eval_shape(empty).partition_spec("data", "tensor")
    q, k, v, k_pages, v_pages, batch = jax.tree.map(lambda *xs: np.stack(xs), *problems)
    cache = sharded(fill, pages, spec)(k_pages, v_pages)
    step = sharded(attend, (tokens, tokens, tokens, spec, P("data")), (tokens, spec))
    out, cache = step(q, k, v, cache, batch)
    assert all(b.sharding.is_equivalent_to(NamedSharding(mesh, spec), b.ndim) for b in cache.buffers)
    results = jax.device_get((out, *sharded(read, spec, pages)(cache)))
    for rank, problem in enumerate(problems):
        selfcheck.verify(problem, selfcheck.Result(*(x[rank] for x in results)), cache_dtype)
