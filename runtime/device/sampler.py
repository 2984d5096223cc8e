"""The sampler's stages, as functions of one rank's rows of logits.

Each is a small program of its own, and the host launches only those that a batch needs. A `lax.cond` would
do the same in one program, but on a GPU it makes the host wait for the device, which ends all overlap.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pagejax.pallas_kernels.cpu.xla_ops import row_max
from pagejax.runtime.device.step_buffer import Controls

NOT_FINITE = -1
"""Stands for the token of a row whose logits allow no choice."""

IN_PROMPT, IS_STOP, ONE_OUTPUT = 1, 2, 4
"""The parts of a mark: two flags, and above them how often the sequence has generated the token."""

_BLOCK = 256


class TokenTables(NamedTuple):
    """What each slot's sequence says of every token of the vocabulary. The host makes one row at a time."""

    marks: Any  # int32 [slots, vocab]
    bias: Any  # float32 [slots, vocab]


class Scores(NamedTuple):
    """The logprob and rank of one token per row, and the row's likeliest tokens."""

    logprob: jax.Array  # [rows]
    rank: jax.Array  # [rows]
    top_ids: jax.Array  # [rows, alternatives]
    top_logprobs: jax.Array  # [rows, alternatives]


def greedy(logits: jax.Array) -> jax.Array:
    """The likeliest token of each row. Reducing by blocks keeps the slow, indexed reductions short."""
    blocks = _blocks(logits)
    comparable = jnp.where(jnp.isnan(blocks), jnp.inf, blocks)  # a vectorised max may skip a NaN
    maxima = jax.lax.platform_dependent(comparable, cpu=row_max, default=lambda x: x.max(-1))
    block = maxima.argmax(-1)
    token = block * _BLOCK + _take(blocks, block).argmax(-1)
    return jnp.where(jnp.isfinite(maxima.max(-1)), token, NOT_FINITE).astype(jnp.int32)


def adjust(
    logits: jax.Array, rows: jax.Array, tables: TokenTables, allowed: jax.Array
) -> tuple[jax.Array, TokenTables]:
    """Applies the bias, the penalties, `min_tokens` and a grammar's bit mask, int32 [rows, vocab / 32]."""
    c = Controls.decode(rows)
    is_new_output = (c.has_tables == 1) & (c.position >= c.num_counted)
    all_marks = tables.marks.at[c.slot, c.input_token].add(is_new_output * ONE_OUTPUT, mode="drop")
    has_tables = c.has_tables[:, None] == 1
    marks = jnp.where(has_tables, all_marks[c.slot], 0)
    counts = marks // ONE_OUTPUT

    logits += jnp.where(has_tables, tables.bias[c.slot], 0)
    penalty = jnp.where(marks & ~IS_STOP, c.repetition_penalty[:, None], 1)
    logits = jnp.where(logits > 0, logits / penalty, logits * penalty)
    logits -= c.frequency_penalty[:, None] * counts + c.presence_penalty[:, None] * (counts > 0)

    too_early = (c.position + 1 < c.min_length)[:, None] & (marks & IS_STOP > 0)
    bits = (allowed[:, :, None] >> jnp.arange(32, dtype=jnp.int32)) & 1
    forbidden = bits.reshape(len(logits), -1)[:, : logits.shape[1]] == 0
    return jnp.where(too_early | forbidden, -jnp.inf, logits), tables._replace(marks=all_marks)


def truncate(logits: jax.Array, rows: jax.Array, by_count: jax.Array, bits_per_pass: int = 1) -> jax.Array:
    """Top-k if `by_count`, else top-p: keeps the likeliest tokens until their weight reaches a target.

    It is exact and sorts nothing. Non-negative floats order as their bits do, so it finds the distance
    below the best logit at which to cut, a few bits in each pass over the vocabulary.
    """
    c = Controls.decode(rows)
    scaled = _scaled(logits, c)
    distances = jax.lax.bitcast_convert_type(jnp.abs(scaled), jnp.int32)
    weights = jnp.where(by_count, 1.0, jnp.exp(scaled))
    target = jnp.where(by_count, c.top_k, c.top_p * weights.sum(-1))

    def refine(cut: jax.Array, lowest_bit: jax.Array | int, num_bits: int) -> jax.Array:
        edges = [cut + (digit << lowest_bit) for digit in range(1, 2**num_bits)]
        weights_before = _row_sums([jnp.where(distances < edge[:, None], weights, 0) for edge in edges])
        digit = jnp.sum(jnp.stack(weights_before) < target, axis=0, dtype=jnp.int32)
        return cut + (digit << lowest_bit)

    cut = jnp.zeros(len(logits), jnp.int32)
    if bits_per_pass == 1:
        cut = jax.lax.fori_loop(0, 31, lambda step, cut: refine(cut, 30 - step, 1), cut)
    else:  # no loop, whose every turn a GPU would launch from the host
        for bits_left in range(31, 0, -bits_per_pass):
            cut = refine(cut, max(bits_left - bits_per_pass, 0), min(bits_left, bits_per_pass))
    applies = jnp.where(by_count, c.top_k > 0, c.top_p < 1)
    # Compared as floats, so that a NaN stays and fails its row.
    is_beyond = -scaled > jax.lax.bitcast_convert_type(cut, jnp.float32)[:, None]
    return jnp.where(applies[:, None] & is_beyond, -jnp.inf, logits)


def draw(logits: jax.Array, rows: jax.Array, last_tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Samples each row, and records the token as its slot's last.

    Gumbel-max picks a block of the vocabulary and then a token in it. That needs few random numbers, and,
    unlike an inverse CDF, hardly ever changes its answer when batching moves the logits by a rounding error.
    """
    c = Controls.decode(rows)
    blocks = _blocks(_scaled(logits, c))
    num_blocks = blocks.shape[1]

    def gumbel_noise(words: jax.Array, position: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(words.astype(jnp.uint32), impl="threefry2x32")
        return jax.random.gumbel(jax.random.fold_in(key, position), (num_blocks + _BLOCK,), jnp.float32)

    noise = jax.vmap(gumbel_noise)(jnp.stack([c.key_high, c.key_low], -1), c.position)
    block = (jnp.log(jnp.exp(blocks).sum(-1)) + noise[:, :num_blocks]).argmax(-1)
    sampled = block * _BLOCK + (_take(blocks, block) + noise[:, num_blocks:]).argmax(-1)
    best = greedy(logits)
    tokens = jnp.where((c.temperature > 0) & (best != NOT_FINITE), sampled, best).astype(jnp.int32)
    return tokens, last_tokens.at[c.slot].set(tokens, mode="drop")


def score(logits: jax.Array, tokens: jax.Array, num_top: int) -> Scores:
    """The logprobs of `tokens` and of the likeliest alternatives."""
    logprobs = jax.nn.log_softmax(logits)
    chosen = _take(logprobs, tokens)
    # The likeliest tokens all lie in the blocks with the highest maxima, so only those are sorted.
    blocks = _blocks(logprobs)
    _, best_blocks = jax.lax.top_k(blocks.max(-1), min(num_top, blocks.shape[1]))
    candidates = _take(blocks, best_blocks).reshape(len(logits), -1)
    top_logprobs, top = jax.lax.top_k(candidates, num_top)
    top_ids = _take(best_blocks, top // _BLOCK) * _BLOCK + top % _BLOCK
    return Scores(chosen, (logprobs > chosen[:, None]).sum(-1) + 1, top_ids, top_logprobs)


def score_processed(logits: jax.Array, rows: jax.Array, tokens: jax.Array, num_top: int) -> Scores:
    """Like `score`, in the distribution that `draw` samples from."""
    return score(_scaled(logits, Controls.decode(rows)), tokens, num_top)


def score_tempered(logits: jax.Array, tokens: jax.Array, temperatures: jax.Array, num_top: int) -> Scores:
    """For a prompt's tokens, which were not drawn: no filter applies. `temperatures` holds float32 bits."""
    temperature = jax.lax.bitcast_convert_type(temperatures, jnp.float32)
    return score(_scaled(logits, Controls(temperature, min_p=jnp.zeros(len(logits)))), tokens, num_top)


def _scaled(logits: jax.Array, c: Controls) -> jax.Array:
    """After temperature and `min_p`, with the best logit at 0."""
    temperature = jnp.where(c.temperature > 0, c.temperature, 1)
    scaled = (logits - logits.max(-1, keepdims=True)) / temperature[:, None]
    return jnp.where(scaled < jnp.log(c.min_p)[:, None], -jnp.inf, scaled)


def _row_sums(arrays: list[jax.Array]) -> list[jax.Array]:
    """As one reduction, so that what the arrays are made of is read once."""
    if len(arrays) == 1:
        return [arrays[0].sum(-1)]
    zeros = [jnp.float32(0)] * len(arrays)
    return list(jax.lax.reduce(arrays, zeros, lambda a, b: list(map(jnp.add, a, b)), [1]))


def _blocks(x: jax.Array) -> jax.Array:
    """[rows, vocab] -> [rows, blocks, _BLOCK], padded with tokens that are never chosen."""
    padded = jnp.pad(x, ((0, 0), (0, -x.shape[1] % _BLOCK)), constant_values=-jnp.inf)
    return padded.reshape(len(x), -1, _BLOCK)


def _take(x: jax.Array, indices: jax.Array) -> jax.Array:
    """`x[i, indices[i]]` for each row i."""
    return jnp.asarray(jax.vmap(lambda row, index: row[index])(x, indices))
