"""What the dense forward takes: its checks, and where each sequence lies in its row."""

from typing import NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from pagejax.models.config import ModelShape
from pagejax.pallas_kernels.attention.training.blockwise import Places


class DenseOptions(TypedDict, total=False):
    """The keywords that all methods of the dense forward take. Arrays start with [batch, length]."""

    segment_ids: ArrayLike | None  # a new sequence starts wherever the value changes
    positions: ArrayLike | None  # without segment_ids, a new sequence starts wherever they do not rise
    inputs_embeds: ArrayLike | None  # [..., hidden], in place of the tokens' embeddings
    routed_experts: ArrayLike | None  # [..., layers, per_token] to replay; -1 leaves it to the router
    remat: bool  # whether a gradient computes each layer again instead of keeping its activations


class Rows(NamedTuple):
    """A checked batch."""

    token_ids: jax.Array  # zeros if there are only embeddings
    mask: jax.Array | None
    segment_ids: jax.Array | None
    positions: jax.Array | None
    inputs_embeds: jax.Array | None
    routed_experts: jax.Array | None

    @property
    def is_packed(self) -> bool:
        return self.segment_ids is not None or self.positions is not None

    def places(self) -> Places:
        shape, columns = self.token_ids.shape, jnp.arange(self.token_ids.shape[1], dtype=jnp.int32)
        is_live = jnp.ones(shape, bool) if self.mask is None else self.mask
        ranks = jnp.cumsum(is_live, axis=1, dtype=jnp.int32) - 1
        latest_live = lax.cummax(jnp.where(is_live, columns, 0), axis=1)

        def before(x: jax.Array) -> jax.Array:
            return jnp.take_along_axis(x, jnp.roll(latest_live, 1, axis=1), axis=1)

        starts = ranks == 0
        if self.segment_ids is not None:
            starts |= self.segment_ids != before(self.segment_ids)
        elif self.positions is not None:
            starts |= self.positions <= before(self.positions)
        # A sequence goes by the rank of its first token.
        firsts = lax.cummax(jnp.where(starts & is_live, ranks, 0), axis=1)
        # Each token of padding is alone, so that its blocks are skipped.
        return Places(jnp.where(is_live, firsts, -1 - columns), jnp.where(is_live, ranks - firsts, 0))


def checked_rows(
    shape: ModelShape, token_ids: ArrayLike | None, attention_mask: ArrayLike | None, options: DenseOptions
) -> Rows:
    """Values are checked where they are on the host, and shapes always."""
    if unknown := options.keys() - DenseOptions.__annotations__.keys():
        raise TypeError(
            f"The dense forward takes {', '.join(DenseOptions.__annotations__)}, not {min(unknown)}."
        )
    embeds = None if (given := options.get("inputs_embeds")) is None else jnp.asarray(given)
    if token_ids is None and embeds is None:
        raise ValueError("Give token_ids or inputs_embeds.")
    ids = jnp.zeros(np.shape(embeds)[:2], jnp.int32) if token_ids is None else jnp.asarray(token_ids)  # type: ignore[arg-type]
    if embeds is not None and (embeds.ndim != 3 or embeds.shape != (*ids.shape, shape.hidden_size)):
        raise ValueError(f"inputs_embeds must be [batch, length, {shape.hidden_size}], not {embeds.shape}.")
    if ids.ndim != 2 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"token_ids must be integers of shape [batch, length], not {jax.typeof(ids)}.")

    def integers(name: str, value: ArrayLike | None, ndim: int = 2) -> jax.Array | None:
        if value is None:
            return None
        if (array := jnp.asarray(value)).shape[:2] != ids.shape or array.ndim != ndim:
            raise ValueError(f"{name} has the shape {array.shape}, but token_ids has {ids.shape}.")
        if name != "attention_mask" and not jnp.issubdtype(array.dtype, jnp.integer):
            raise ValueError(f"{name} must be integers, not {array.dtype}.")
        return array.astype(bool if name == "attention_mask" else jnp.int32)

    rows = Rows(
        ids,
        integers("attention_mask", attention_mask),
        integers("segment_ids", options.get("segment_ids")),
        integers("positions", options.get("positions")),
        embeds,
        integers("routed_experts", options.get("routed_experts"), ndim=4),
    )
    if rows.routed_experts is not None:
        _check_experts(options.get("routed_experts"), rows.routed_experts.shape[2], shape)
    if not rows.is_packed:
        _check_length(ids.shape[1], shape)
    if not isinstance(attention_mask, jax.Array):
        is_live = np.ones(ids.shape, bool) if attention_mask is None else np.asarray(attention_mask, bool)
        _check_values(shape, is_live, token_ids, options)
    return rows


def _check_experts(experts: object, num_layers: int, shape: ModelShape) -> None:
    if not shape.num_experts:
        raise ValueError("routed_experts was given, but this model has no experts.")
    if num_layers != shape.num_layers:
        raise ValueError(f"routed_experts must have a row for each of {shape.num_layers} layers.")
    if isinstance(experts, np.ndarray) and experts.max() >= shape.num_experts:
        raise ValueError(
            f"routed_experts names expert {experts.max()}, but the model has {shape.num_experts}."
        )


def _check_length(length: int, shape: ModelShape) -> None:
    if length > shape.max_model_len:
        raise ValueError(f"{length} tokens exceed this model's {shape.max_model_len} positions.")


def _check_values(
    shape: ModelShape, is_live: np.ndarray, token_ids: ArrayLike | None, options: DenseOptions
) -> None:
    def check_range(values: object, limit: int, message: str) -> None:
        if (
            isinstance(values, np.ndarray)
            and (outside := values[is_live & ((values < 0) | (values >= limit))]).size
        ):
            raise ValueError(message.format(outside[0], limit))

    check_range(token_ids, shape.vocab_size, "Token id {} is outside the vocabulary of {}.")
    check_range(options.get("positions"), shape.max_model_len, "Position {} is outside this model's {}.")
    if options.get("positions") is None and isinstance(segments := options.get("segment_ids"), np.ndarray):
        for row, live in zip(segments, is_live, strict=True):
            edges = np.flatnonzero(np.diff(row[live])) + 1
            _check_length(int(np.diff(edges, prepend=0, append=live.sum()).max()), shape)
