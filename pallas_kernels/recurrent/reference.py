"""What the kernels must compute, one token at a time, in NumPy's float64."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from pagejax.pallas_kernels.recurrent.batch import NEW_SEQUENCE, RecurrentBatch


def causal_convolution(
    x: ArrayLike, weight: ArrayLike, pool: ArrayLike, batch: RecurrentBatch
) -> tuple[np.ndarray, np.ndarray]:
    x, weight, pool = (np.array(each, np.float64) for each in (x, weight, pool))
    out = np.zeros_like(x)
    for token, state in _tokens(pool, batch):
        window = np.concatenate([state, x[token, None]])
        out[token], state[...] = (weight * window).sum(axis=0), window[1:]
    return out, pool


def gated_delta_rule(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    log_decay: ArrayLike,
    beta: ArrayLike,
    pool: ArrayLike,
    batch: RecurrentBatch,
) -> tuple[np.ndarray, np.ndarray]:
    q, k, v, log_decay, beta, pool = (np.array(x, np.float64) for x in (q, k, v, log_decay, beta, pool))
    out, group = np.zeros_like(v), v.shape[1] // k.shape[1]
    for token, states in _tokens(pool, batch):
        for head, state in enumerate(states):
            query, key = q[token, head // group], k[token, head // group]
            state *= np.exp(log_decay[token, head])
            state += np.outer(beta[token, head] * (v[token, head] - state @ key), key)
            out[token, head] = state @ query
    return out, pool


def _tokens(pool: np.ndarray, batch: RecurrentBatch) -> Iterator[tuple[int, np.ndarray]]:
    """Each live token, with the row of `pool` that holds its sequence's state so far."""
    starts, num_seqs, read_slots, write_slots = map(np.asarray, batch[:4])
    for seq in range(num_seqs):
        for token in range(starts[seq], starts[seq + 1]):
            if token == starts[seq]:
                pool[write_slots[seq]] = 0 if read_slots[seq] == NEW_SEQUENCE else pool[read_slots[seq]]
            yield token, pool[write_slots[seq]]
