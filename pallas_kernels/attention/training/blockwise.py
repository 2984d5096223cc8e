"""Flash attention in plain XLA: a block of queries meets a block of keys, and no scores are kept.

Only the tangent is written out. It is linear, so JAX transposes it into the usual backward pass, and forward
mode and higher derivatives work too.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_HIDDEN = np.float32(-1e30)  # finite, so that a query whose first block hides every key makes no NaN

Carry = TypeVar("Carry")
Attended = tuple[jax.Array, jax.Array]  # float32 outputs, and the log of each softmax's sum


class Scoring(NamedTuple):
    scale: float
    window: int | None
    soft_cap: float | None


class Places(NamedTuple):
    """Where each token stands. Both are int32 [batch, length]."""

    sequences: jax.Array  # its sequence in the row; negative for padding
    offsets: jax.Array  # how many tokens of that sequence precede it


def blockwise_attention(
    q: jax.Array,  # [batch, length, kv_heads, group, head_dim]
    k: jax.Array,  # [batch, length, kv_heads, head_dim]
    v: jax.Array,  # [batch, length, kv_heads, value_dim]
    places: Places,
    scoring: Scoring,
    block: int,
) -> Attended:
    """[batch, length, kv_heads, group, value_dim], and [batch, length, kv_heads, group, 1]."""
    batch, length = q.shape[:2]
    count = -(-length // block)
    size = -(-length // count)

    def cut(x: jax.Array, fill: int = 0) -> jax.Array:
        padding = [(0, 0), (0, count * size - length)] + [(0, 0)] * (x.ndim - 2)
        blocks = jnp.pad(x, padding, constant_values=fill).reshape(batch, count, size, *x.shape[2:])
        return blocks.swapaxes(0, 1)

    q, k, v = jnp.moveaxis(cut(q), 2, 4), cut(k).swapaxes(2, 3), cut(v).swapaxes(2, 3)
    places = Places(cut(places.sequences, -1), cut(places.offsets))
    if count == 1:  # no loop to compile
        own = jax.tree.map(lambda x: x[0], places)
        scores = jnp.where(_visible(own, own, scoring), _scores(q[0], k[0], scoring), _HIDDEN)
        log_sums = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
        results = _weigh(jnp.exp(scores - log_sums), v[0])[None], log_sums[None]
    else:
        results = _attend(scoring, q, k, v, places)
    out, log_sums = (
        x.transpose(1, 0, 4, 2, 3, 5).reshape(batch, count * size, *x.shape[2:4], -1)[:, :length]
        for x in results
    )
    return out, log_sums


def _visible(queries: Places, keys: Places, scoring: Scoring) -> jax.Array:
    """[batch, 1, 1, queries, keys]"""
    distance = queries.offsets[:, :, None] - keys.offsets[:, None]
    visible = (queries.sequences[:, :, None] == keys.sequences[:, None]) & (distance >= 0)
    return (visible if scoring.window is None else visible & (distance < scoring.window))[:, None, None]


def _scores(q: jax.Array, k: jax.Array, scoring: Scoring) -> jax.Array:
    scores = jnp.einsum("bhgqd,bhkd->bhgqk", q, k, preferred_element_type=jnp.float32) * scoring.scale
    return scores if scoring.soft_cap is None else scoring.soft_cap * jnp.tanh(scores / scoring.soft_cap)


def _weigh(weights: jax.Array, v: jax.Array) -> jax.Array:
    return jnp.einsum("bhgqk,bhkd->bhgqd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32)


def _over_visible_blocks(
    visit: Callable[[Carry, jax.Array, Any], Carry],
    carry: Carry,
    queries: Places,
    keys: Places,
    blocks: Any,
    scoring: Scoring,
) -> Carry:
    """Skips the blocks of keys that are later, outside the window, or of other sequences."""

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(carry: Carry, each: tuple[Places, Any]) -> tuple[Carry, None]:
        visible = _visible(queries, each[0], scoring)
        return lax.cond(visible.any(), visit, lambda carry, *_: carry, carry, visible, each[1]), None

    return lax.scan(step, carry, (keys, blocks))[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attend(scoring: Scoring, q: jax.Array, k: jax.Array, v: jax.Array, places: Places) -> Attended:
    """Q is [blocks, batch, kv_heads, group, size, head_dim], and K and V lack the group."""

    def of_queries(each: tuple[jax.Array, Places]) -> Attended:
        q, own = each

        def visit(carry: tuple[jax.Array, ...], visible: jax.Array, kv: Any) -> tuple[jax.Array, ...]:
            out, total, peak = carry
            scores = jnp.where(visible, _scores(q, kv[0], scoring), _HIDDEN)
            new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
            weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            return (
                out * fade + _weigh(weights, kv[1]),
                total * fade + weights.sum(-1, keepdims=True),
                new_peak,
            )

        out, total = _zeros(q, v)
        start: tuple[jax.Array, ...] = (out, total, total + _HIDDEN)
        out, total, peak = _over_visible_blocks(visit, start, own, places, (k, v), scoring)
        return out / total, peak + jnp.log(total)

    return lax.map(of_queries, (q, places))  # type: ignore[no-any-return]


@_attend.defjvp
def _attend_with_tangent(scoring: Scoring, primals: Any, tangents: Any) -> tuple[Attended, Attended]:
    q, k, v, places = primals
    out, log_sums = _attend(scoring, *primals)
    # In float32 between the blocks, since the backward pass sums over them there.
    dq, dk, dv = (x.astype(jnp.float32) for x in tangents[:3])

    def of_queries(each: tuple[jax.Array, jax.Array, jax.Array, Places]) -> Attended:
        q, dq, log_sums, own = each

        def visit(carry: Attended, visible: jax.Array, kv: Any) -> Attended:
            k, v, dk, dv = kv
            score = functools.partial(_scores, scoring=scoring)
            scores, d_scores = jax.jvp(score, (q, k), (dq.astype(q.dtype), dk.astype(k.dtype)))
            weights = jnp.exp(jnp.where(visible, scores, _HIDDEN) - log_sums)
            d_weights = weights * d_scores
            d_out = _weigh(d_weights, v) + _weigh(weights, dv.astype(v.dtype))
            return carry[0] + d_out, carry[1] + d_weights.sum(axis=-1, keepdims=True)

        return _over_visible_blocks(visit, _zeros(q, v), own, places, (k, v, dk, dv), scoring)

    d_out, d_log_sums = lax.map(jax.checkpoint(of_queries, prevent_cse=False), (q, dq, log_sums, places))
    return (out, log_sums), (d_out - out * d_log_sums, d_log_sums)


def _zeros(q: jax.Array, v: jax.Array) -> Attended:
    return jnp.zeros((*q.shape[:-1], v.shape[-1]), jnp.float32), jnp.zeros((*q.shape[:-1], 1), jnp.float32)
