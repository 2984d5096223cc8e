"""Paged attention in dense float64 NumPy: slow, plain, and the definition of a right answer."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pagejax.pallas_kernels.attention.batch import PagedBatch

Array = NDArray[Any]


def write_tokens(pages: Array, new: Array, batch: PagedBatch) -> Array:
    """A copy of `pages` [pages, page_size, kv_heads, head_dim] with `new` [tokens, ...] in its slots."""
    pages = pages.copy()
    for tokens, page_ids, offsets in _sequences(batch, page_size=pages.shape[1]):
        first_new = len(offsets) - len(tokens)
        pages[page_ids[first_new:], offsets[first_new:]] = new[tokens]
    return pages


def attend(
    q: Array,  # [tokens, q_heads, head_dim]
    k_pages: Array,  # [pages, page_size, kv_heads, head_dim], new tokens included
    v_pages: Array,  # likewise, or the first columns of a latent's `k_pages`
    batch: PagedBatch,
    *,
    scale: float | None = None,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    sinks: Array | None = None,  # [q_heads]
) -> Array:
    """The output of `paged_attention` on pages that already hold the new tokens."""
    out = np.zeros((*q.shape[:2], v_pages.shape[3]), np.float64)
    by_kv_head = (k_pages.shape[2], -1)  # and then by query head within its group
    sink = np.full(q.shape[1], -np.inf) if sinks is None else np.asarray(sinks, np.float64)
    sink = sink.reshape(*by_kv_head, 1, 1)
    for tokens, page_ids, offsets in _sequences(batch, page_size=k_pages.shape[1]):
        if sliding_window:  # what no query sees may be anything
            num_seen = len(tokens) + sliding_window - 1
            page_ids, offsets = page_ids[-num_seen:], offsets[-num_seen:]
        queries = q[tokens].astype(np.float64).swapaxes(0, 1).reshape(*by_kv_head, q.shape[2])
        keys, values = (
            pages[page_ids, offsets].astype(np.float64).swapaxes(0, 1) for pages in (k_pages, v_pages)
        )
        scores = queries @ keys.swapaxes(1, 2) * (q.shape[-1] ** -0.5 if scale is None else scale)
        scores = scores.reshape(*by_kv_head, len(tokens), len(offsets))
        if soft_cap is not None:
            scores = soft_cap * np.tanh(scores / soft_cap)
        positions = np.arange(len(offsets))
        age = positions[-len(tokens) :, None] - positions
        scores = np.where((age >= 0) & (age < (sliding_window or len(positions))), scores, -np.inf)
        top = np.maximum(scores.max(-1, keepdims=True), sink)
        weights = np.exp(scores - top)
        weights /= weights.sum(-1, keepdims=True) + np.exp(sink - top)
        mixed = weights.reshape(*by_kv_head, len(offsets)) @ values
        out[tokens] = mixed.reshape(q.shape[1], len(tokens), -1).swapaxes(0, 1)
    return out


def _sequences(batch: PagedBatch, page_size: int) -> Iterator[tuple[Array, Array, Array]]:
    """For each sequence with new tokens: their rows, and the page and offset of its every position."""
    page_table, kv_lens, query_starts, num_seqs = (np.asarray(field) for field in batch)
    for seq in range(num_seqs):
        tokens, positions = np.arange(query_starts[seq], query_starts[seq + 1]), np.arange(kv_lens[seq])
        if len(tokens):
            yield tokens, page_table[seq, positions // page_size], positions % page_size
