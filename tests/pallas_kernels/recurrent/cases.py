"""Ragged batches for the recurrent kernels, with NaN wherever a kernel has nothing to read."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np

from pagejax.pallas_kernels.gpu import attention_backend
from pagejax.pallas_kernels.recurrent import reference
from pagejax.pallas_kernels.recurrent.batch import NEW_SEQUENCE, RecurrentBatch
from pagejax.pallas_kernels.recurrent.convolution import causal_convolution
from pagejax.pallas_kernels.recurrent.delta_rule import gated_delta_rule
from pagejax.pallas_kernels.recurrent.formulas import Part
from tests.pallas_kernels.attention.cases import ON_CPU, on_card

_STATIC = ("platform", "decode_only", "interpret")

# The new tokens of each sequence. All fit the default shapes, so they share a program.
SCENARIOS = {
    "mixed": [1, 70, 0, 2, 1, 65, 3, 1],
    "full": [64, 1, 1, 86],
    "one_prefill": [152],
    "decodes": [1, 1, 0, 1, 1, 1, 1, 1],
    "no_sequences": [],
}
# Of the largest value. The 16-bit kernels round the operands of each product.
TOLERANCES = {"float32": 2e-5, "bfloat16": 2e-2, "float16": 3e-3}


def make_batch(lengths, max_seqs=8):
    """In turn, sequences go on in place, start anew, and start from a snapshot in slot 1 that they share."""
    rng, junk = np.random.default_rng(0), [10**6] * (max_seqs - len(lengths))
    writes = list(2 + rng.permutation(max_seqs)[: len(lengths)])
    reads = [(slot, NEW_SEQUENCE, 1)[seq % 3] for seq, slot in enumerate(writes)]
    columns = ([*np.cumsum([0, *lengths]), *junk], len(lengths), reads + junk, writes + junk)
    return RecurrentBatch(*(np.array(column, np.int32) for column in columns))


def make_pool(batch, shape, dtype):
    pool = np.random.default_rng(1).standard_normal((len(batch.read_slots) + 2, *shape), np.float32)
    pool[~np.isin(np.arange(len(pool)), batch.read_slots)] = np.nan
    return pool.astype(jnp.dtype(dtype))


def with_padding(x, batch, dtype):
    x[batch.query_starts[batch.num_seqs] :] = np.nan
    return x.astype(jnp.dtype(dtype))


def make_problem(
    lengths, *, tokens=152, max_seqs=8, heads=(2, 4), dims=(16, 32), dtype="float32", repeats=False
):
    """The arguments of the delta rule. `repeats` gives the worst conditioning: like keys, and no decay."""
    rng, batch = np.random.default_rng(2), make_batch(lengths, max_seqs)
    q, k = rng.standard_normal((2, tokens, heads[0], dims[0]))
    k = k[:1] + 0.01 * k if repeats else k
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    v = rng.standard_normal((tokens, heads[1], dims[1]))
    # Heads that forget almost nothing, up to some that forget everything at some tokens.
    log_decay = -rng.exponential(size=(tokens, heads[1])) * np.geomspace(1e-3, 3, heads[1]) * (not repeats)
    beta = rng.uniform(0.95 if repeats else 0, 1, (tokens, heads[1]))
    inputs = [with_padding(x, batch, dtype) for x in (q, k, v)]
    gates = [with_padding(x, batch, "float32") for x in (log_decay, beta)]
    return [*inputs, *gates, make_pool(batch, (heads[1], dims[1], dims[0]), "float32"), batch]


@contextlib.contextmanager
def running(backend, card="h100", interpret=True):
    """Yields the keywords that reach a backend's kernels. "dense" is the differentiable form."""
    if backend in ("cpu", "dense", "xla"):
        with attention_backend("xla"):
            yield {"platform": {"cpu": "cpu", "dense": None, "xla": "gpu"}[backend]}
    else:
        with attention_backend(backend), on_card(card) if backend == "mosaic" else contextlib.nullcontext():
            yield {"platform": "tpu" if backend == "tpu" else "gpu", "interpret": ON_CPU and interpret}


@functools.partial(jax.jit, static_argnames=_STATIC)
def delta_rule(*problem, **options):
    with jax.default_matmul_precision("highest" if problem[0].dtype == jnp.float32 else None):
        out, pool = gated_delta_rule(*problem, **options)
    return jnp.where(jnp.arange(len(out))[:, None, None] < problem[-1].query_lens().sum(), out, 0), pool


convolve = jax.jit(causal_convolution, static_argnames=("parts", *_STATIC))


def assert_close(found, wanted, tolerance):
    """NaN must be just where it is wanted."""
    found = np.asarray(found, np.float64)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * np.abs(np.nan_to_num(wanted)).max())


def check_convolution(lengths, *, tokens=152, max_seqs=8, heads=(4, 8), dim=64, dtype="float32", **options):
    rng, batch, channels = np.random.default_rng(0), make_batch(lengths, max_seqs), sum(heads) * dim
    parts = (Part(heads[0], dim, jax.nn.silu, length=0.5), Part(heads[1], dim, jax.nn.silu))
    x = with_padding(rng.standard_normal((tokens, channels + dim)), batch, dtype)
    x[:, channels:] = np.nan
    problem = (
        rng.standard_normal((4, channels), np.float32),
        make_pool(batch, (3, channels), "float32"),
        batch,
    )
    found, pool = convolve(x, *problem, parts, **options)

    sums, wanted_pool = reference.causal_convolution(x[:, :channels], *problem)
    keys, values = np.split((sums / (1 + np.exp(-sums)))[: sum(lengths)], [heads[0] * dim], axis=1)
    keys = keys.reshape(-1, heads[0], dim)
    keys = 0.5 * keys / np.sqrt(np.square(keys).sum(axis=2, keepdims=True) + 1e-6)
    assert_close(pool, wanted_pool, 0)
    for own, wanted in zip(found, (keys, values.reshape(-1, heads[1], dim)), strict=True):
        assert own.dtype == x.dtype
        rounding = max(float(jnp.finfo(x.dtype).eps), 1e-5)
        np.testing.assert_allclose(np.asarray(own, np.float64)[: len(wanted)], wanted, rounding, atol=1e-5)


def check(problem, **options):
    *_, pool, batch = problem
    found = delta_rule(*problem, **options)
    for array, wanted in zip(found, reference.gated_delta_rule(*problem), strict=True):
        assert_close(array, wanted, TOLERANCES[problem[2].dtype.name])
    untouched = ~np.isin(np.arange(len(pool)), batch.write_slots[np.asarray(batch.query_lens()) > 0])
    np.testing.assert_array_equal(np.asarray(found[1])[untouched], pool[untouched])
    assert found[0].dtype == problem[2].dtype


def check_that_nan_stays_in_its_sequence(problem, **options):
    """Spoils sequence 1 alone."""
    batch, spoiled = problem[-1], [np.copy(x) for x in problem[:5]]
    own = slice(*batch.query_starts[1:3])
    for x in spoiled:
        x[own] = np.nan
    run = functools.partial(delta_rule, **options)
    (out, pool), (clean_out, clean_pool) = (
        [np.array(x, np.float32) for x in run(*inputs, *problem[5:])] for inputs in (spoiled, problem[:5])
    )
    clean_out[own] = clean_pool[batch.write_slots[1]] = np.nan
    np.testing.assert_array_equal(out, clean_out)
    np.testing.assert_array_equal(pool, clean_pool)
