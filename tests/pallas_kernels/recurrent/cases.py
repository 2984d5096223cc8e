"""Ragged batches for the recurrent kernels, with NaN wherever a kernel has nothing to read."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from pagejax.pallas_kernels.recurrent import reference
from pagejax.pallas_kernels.recurrent.batch import NEW_SEQUENCE, RecurrentBatch
from pagejax.pallas_kernels.recurrent.delta_rule import gated_delta_rule

# The new tokens of each sequence. All fit the default shapes, so they share a program.
SCENARIOS = {
    "mixed": [1, 70, 0, 2, 1, 65, 3],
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
    lengths, *, tokens=152, max_seqs=8, heads=(2, 4), dims=(16, 8), dtype="float32", repeats=False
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


@functools.cache
def delta_rule(platform, **options):
    def run(*problem):
        with jax.default_matmul_precision("highest" if problem[0].dtype == jnp.float32 else None):
            return gated_delta_rule(*problem, platform, **options)

    return jax.jit(run)


def assert_close(found, wanted, tolerance):
    """NaN must be just where it is wanted."""
    found = np.asarray(found, np.float64)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * np.abs(np.nan_to_num(wanted)).max())


def check(problem, platform, **options):
    *_, pool, batch = problem
    found = delta_rule(platform, **options)(*problem)
    for array, wanted in zip(found, reference.gated_delta_rule(*problem), strict=True):
        assert_close(array, wanted, TOLERANCES[problem[2].dtype.name])
    untouched = ~np.isin(np.arange(len(pool)), batch.write_slots[np.asarray(batch.query_lens()) > 0])
    np.testing.assert_array_equal(np.asarray(found[1])[untouched], pool[untouched])
    assert found[0].dtype == problem[2].dtype


def check_that_nan_stays_in_its_sequence(problem, platform, **options):
    """Spoils sequence 1 alone."""
    batch, spoiled = problem[-1], [np.copy(x) for x in problem[:5]]
    own = slice(*batch.query_starts[1:3])
    for x in spoiled:
        x[own] = np.nan
    run = delta_rule(platform, **options)
    (out, pool), (clean_out, clean_pool) = (
        [np.array(x, np.float32) for x in run(*inputs, *problem[5:])] for inputs in (spoiled, problem[:5])
    )
    clean_out[own] = clean_pool[batch.write_slots[1]] = np.nan
    np.testing.assert_array_equal(out, clean_out)
    np.testing.assert_array_equal(pool, clean_pool)
