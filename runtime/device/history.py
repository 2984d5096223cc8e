"""The sampler's stages that read a sequence's tokens: bad words, and a request's own logits processors.

The tokens are kept on the device, so steps still overlap, and each row of a draft sees the rows before it.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.tree_util import Partial

from pagejax.errors import InvalidRequestError
from pagejax.runtime.device.setup.blueprint import Blueprint
from pagejax.runtime.device.setup.target import Target
from pagejax.runtime.device.step_buffer import Controls
from pagejax.runtime.device.transfer import OUT_OF_RANGE, to_devices
from pagejax.runtime.values.sampling_params import MAX_BAD_WORD_TOKENS, LogitsProcessor

_FEW_ROWS = 8  # so that a processor for each prompt does not run on the whole batch


class Histories(NamedTuple):
    """A row for each slot. They are allocated when a request first needs one, and made one row at a time."""

    token_ids: Any  # int32 [slots, max_model_len]
    word_tokens: Any  # int32 [slots, MAX_BAD_WORD_TOKENS]: the words end to end, each one backwards
    word_offsets: Any  # likewise: how far before its word's last token each one stands


class TokenHistory(NamedTuple):
    """What a logits processor knows of its sequence."""

    token_ids: jax.Array  # int32 [max_model_len]: prompt and output, and then vocab_size, which is no id
    length: jax.Array
    prompt_length: jax.Array


def abstract_histories(b: Blueprint) -> Histories:
    widths = b.pool.max_model_len, MAX_BAD_WORD_TOKENS, MAX_BAD_WORD_TOKENS
    return Histories._make(b.target.on_each_rank((b.batch.max_num_seqs, width)) for width in widths)


def history_row(token_ids: Sequence[int], bad_words: Sequence[Sequence[int]], length: int) -> Histories:
    def padded(values: Sequence[int], width: int, padding: int) -> np.ndarray:
        return np.pad(np.array(values, np.int32), (0, width - len(values)), constant_values=padding)

    return Histories(
        padded(token_ids, length, 0),
        padded([token for word in bad_words for token in reversed(word)], MAX_BAD_WORD_TOKENS, OUT_OF_RANGE),
        padded([offset for word in bad_words for offset in range(len(word))], MAX_BAD_WORD_TOKENS, 0),
    )


def record(logits: jax.Array, rows: jax.Array, token_ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Adds each row's input token to its history, and copies the logits for the later stages to write in."""
    c = Controls.decode(rows)
    return jnp.copy(logits), token_ids.at[c.slot, c.position].set(c.input_token, mode="drop")


def ban_words(logits: jax.Array, rows: jax.Array, histories: Histories) -> jax.Array:
    """Forbids the last token of each word whose other tokens are the end of the output."""

    def ban(logits: jax.Array, c: Controls) -> jax.Array:
        tokens, offsets = histories.word_tokens[c.slot], histories.word_offsets[c.slot]
        positions = c.position + 1 - offsets
        fits = (positions >= c.prompt_length) & (histories.token_ids[c.slot, positions] == tokens)
        # Any token but a word's last is no candidate itself, and rules its word out unless it fits.
        last = jnp.arange(len(tokens)) - offsets
        is_spared = (offsets > 0).at[last].max((offsets > 0) & ~fits) | (c.prompt_length == 0)
        return logits.at[jnp.where(is_spared, OUT_OF_RANGE, tokens)].set(-jnp.inf, mode="drop")

    return jnp.asarray(jax.vmap(ban)(logits, Controls.decode(rows)))


def check_processor(b: Blueprint, processor: LogitsProcessor) -> None:
    """Traces it now, since an error inside a step would end every request."""
    history = TokenHistory._make(
        jax.ShapeDtypeStruct(shape, jnp.int32) for shape in [(b.pool.max_model_len,), (), ()]
    )
    try:
        with b.target.tracing():
            pytree = jax.device_put(_as_pytree(processor), b.target.replicated)
            _call.eval_shape(pytree, history, jax.ShapeDtypeStruct((b.vocab_size,), jnp.float32))
    except Exception as error:
        name, cause = getattr(processor, "__name__", type(processor).__name__), str(error).partition("\n")[0]
        raise InvalidRequestError(
            f"logits_processors takes functions (history, logits) -> logits that jax.jit can trace, but "
            f"{name} failed with {type(error).__name__}: {cause}",
            "logits_processors",
        ) from error


def process(
    target: Target,
    processor: LogitsProcessor,
    rows_by_rank: Sequence[Sequence[int]],
    logits: jax.Array,
    rows: jax.Array,
    token_ids: jax.Array,
) -> jax.Array:
    """Applies it to these rows of `logits`, which it donates. Unlike the other stages, it compiles on use."""
    num_rows = len(logits) // target.num_ranks
    width = min(_FEW_ROWS, num_rows) if max(map(len, rows_by_rank)) <= _FEW_ROWS else num_rows
    indices = np.full((target.num_ranks, width), OUT_OF_RANGE, np.int32)
    for rank, own in enumerate(rows_by_rank):
        indices[rank, : len(own)] = own
    with target.tracing():
        pytree = jax.device_put(_as_pytree(processor), target.replicated)
        chosen = to_devices(indices.ravel(), target.by_rank)
        return _process_program(target.mesh)(pytree, logits, rows, token_ids, chosen)


def _as_pytree(processor: LogitsProcessor) -> Partial:
    """A callable pytree keeps its arrays as arguments, so that new values compile nothing."""
    is_leaf = jax.tree_util.all_leaves([processor])
    return Partial(processor) if is_leaf else Partial(operator.call, processor)


@jax.jit
def _call(processor: Partial, history: TokenHistory, logits: jax.Array) -> jax.Array:
    result = processor(history, logits)
    if getattr(result, "shape", None) != logits.shape or not jnp.issubdtype(result.dtype, jnp.floating):
        found = jax.typeof(result) if hasattr(result, "shape") else type(result).__name__
        raise TypeError(f"it returns {found} for logits of {logits.shape[0]} floats.")
    return jnp.asarray(result, jnp.float32)


@functools.lru_cache(maxsize=16)
def _process_program(mesh: Mesh) -> Callable[..., jax.Array]:
    def process_logits(
        processor: Partial, logits: jax.Array, rows: jax.Array, token_ids: jax.Array, indices: jax.Array
    ) -> jax.Array:
        c = Controls.decode(rows[indices])
        is_written = jnp.arange(token_ids.shape[1]) <= c.position[:, None]
        own = jnp.where(is_written, token_ids[c.slot], logits.shape[1])
        histories = TokenHistory(own, c.position + 1, c.prompt_length)
        results = jax.vmap(_call, (None, 0, 0))(processor, histories, logits[indices])
        return logits.at[indices].set(results, mode="drop")

    in_specs = (P(), *[P("data")] * 4)
    sharded = jax.shard_map(
        process_logits, mesh=mesh, in_specs=in_specs, out_specs=P("data"), check_vma=False
    )
    return jax.jit(sharded, donate_argnums=1, out_shardings=jax.NamedSharding(mesh, P("data")))
