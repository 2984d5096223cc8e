"""Batches that every backend must get right, and the way to check one.

check("tpu", make_problem(SCENARIOS["mixed"]), interpret=pltpu.InterpretParams(detect_races=True))
"""

import contextlib
import dataclasses

import jax
import numpy as np
import pytest

from pagejax.pallas_kernels import selfcheck
from pagejax.pallas_kernels.attention.backends import BACKENDS, PLATFORMS, load_backend, why_unavailable
from pagejax.pallas_kernels.gpu import current_card
from tests.compile_check.cards import CARDS

ON_CPU = jax.default_backend() == "cpu"
TESTED_BACKENDS = [
    name for name in BACKENDS if ON_CPU or name == "xla" or jax.default_backend() in PLATFORMS[name]
]

# (new tokens, all tokens) of each sequence. All fit `make_problem`'s default shapes, so they share a program.
SCENARIOS = {
    "mixed": [(1, 37), (19, 19), (1, 1), (9, 70), (2, 17), (1, 96)],
    "full": [(20, 33), (1, 16), (1, 17), (30, 30), (1, 15), (8, 48), (1, 32), (2, 2)],
    "one_prefill": [(64, 64)],
    "late_chunk": [(50, 127)],
    "decodes": [(1, 1), (1, 15), (1, 16), (1, 17), (1, 128), (1, 33), (1, 64), (1, 2)],
    "one_decode": [(1, 100)],
    "idle_sequences": [(0, 20), (1, 18), (0, 0), (5, 21), (0, 33)],
    "idle_among_decodes": [(0, 20), (1, 18), (0, 0), (1, 50), (0, 33)],
    "no_sequences": [],
}
DECODE_SCENARIOS = ["decodes", "one_decode", "idle_among_decodes", "no_sequences"]


def needs(backend):
    """The mark that skips a test where the backend can be neither run nor interpreted, and says why."""
    is_foreign = backend in BACKENDS and backend not in TESTED_BACKENDS
    reason = f"{backend} is for another device" if is_foreign else why_unavailable(backend)
    return pytest.mark.skipif(bool(reason), reason=reason or "")


def skip_if_too_wide(backend, head_dim):
    """Only some cards have the shared memory that mosaic needs for a latent, and for the widest heads."""
    if head_dim > 256 and current_card().shared_bytes < load_backend(backend).LIMITS.wide_shared_bytes:
        pytest.skip("needs more shared memory")


def make_problem(lengths=SCENARIOS["mixed"], **overrides):
    """A `selfcheck.Problem` with NaN in unused slots and padding tokens, and junk in unused integers."""
    page_size = overrides.get("page_size", 16)
    shapes = {
        "num_heads": 4,
        "num_kv_heads": 2,
        "head_dim": 64,
        "page_size": page_size,
        "dtype": np.float32,
        "num_tokens": 64,
        "max_seqs": 8,
        "max_pages": 128 // page_size,
        "num_pages": 8 + 384 // page_size,
    }
    return selfcheck.random_problem(lengths, **shapes | overrides)


def make_sinks(num_heads):
    """Each head's is another, and most take a good part of the softmax."""
    return np.linspace(-1, 5, num_heads, dtype=np.float32)


def without_pages_behind(problem, sliding_window):
    """As a scheduler leaves it: what lies wholly behind every query's window is NaN, another's or no page."""
    page_table, kv_lens, query_starts, num_seqs = problem.batch
    page_size = problem.k_pages.shape[1]
    for seq in range(num_seqs):
        first_seen = kv_lens[seq] - (query_starts[seq + 1] - query_starts[seq]) - sliding_window + 1
        freed = page_table[seq, : max(first_seen, 0) // page_size]
        problem.k_pages[freed] = problem.v_pages[freed] = np.nan
        freed[-2::-3], freed[-3::-3] = page_table[0, (kv_lens[0] - 1) // page_size], -1
    return problem


@contextlib.contextmanager
def xla_alone():
    """As on a machine with no C++ compiler. The choice is made while tracing, so no trace may be reused."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PAGEJAX_CPU_KERNELS", "off")
        jax.clear_caches()
        try:
            yield
        finally:
            jax.clear_caches()


def on_card(name):
    """Interprets the code path of this card, cut down to two cores. A real card runs its own."""
    return dataclasses.replace(CARDS[name], num_cores=2).tracing() if ON_CPU else contextlib.nullcontext()


def interprets(backend):
    return ON_CPU and backend != "xla"


def served(backend, problem):
    """The mosaic backend has no float32. It gets float16, whose tolerance is the next tightest."""
    if backend != "mosaic" or problem.q.dtype != np.float32:
        return problem
    return selfcheck.Problem(*jax.tree.map(lambda x: x.astype(np.float16), problem[:5]), problem.batch)


def run(backend, problem, cache_dtype=None, **options):
    problem = served(backend, problem)
    options.setdefault("interpret", interprets(backend))
    return selfcheck.run(problem, backend, cache_dtype or problem.q.dtype, **options)


def check(backend, problem, cache_dtype=None, **options):
    """Holds the output and every slot of the cache to the reference. `options` go to `paged_attention`."""
    problem = served(backend, problem)
    result = run(backend, problem, cache_dtype, **options)
    shape = (*problem.q.shape[:2], options.get("value_dim") or problem.q.shape[2])
    assert (result.out.shape, result.out.dtype) == (shape, problem.q.dtype)
    assert not result.out[problem.batch.query_starts[problem.batch.num_seqs] :].any(), "padding is not zero"
    semantics = {
        name: options.get(name) for name in ("scale", "sliding_window", "soft_cap", "sinks", "value_dim")
    }
    selfcheck.verify(problem, result, cache_dtype or problem.q.dtype, **semantics)
    return result
