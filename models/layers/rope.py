"""Rotary position embeddings: their settings in config.json, and the rotation."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pagejax.models.config import DecoderConfig, Fields, Rope


class Rotation(NamedTuple):
    cos: jax.Array  # float32 [tokens, 1, pairs]
    sin: jax.Array
    query_scale: jax.Array | None = None  # float32 [tokens, 1, 1]


_COMMON_FIELDS = {
    *("rope_type", "type", "rope_theta", "original_max_position_embeddings"),
    *("partial_rotary_factor", "finetuned"),
}
_FIELDS_OF_TYPE = {
    "default": (),
    "linear": ("factor",),
    "proportional": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
}
# These belong to other kinds of rotation, which some engines switch on by the field alone.
_REFUSED_FIELDS = {
    *("mrope_section", "mrope_interleaved", "xdrope_section", "interleaved", "alpha"),
    *("short_factor", "long_factor", "short_mscale", "long_mscale"),
    *("llama_4_scaling_beta", "full_attention", "sliding_attention"),
}

_logger = logging.getLogger(__name__)


def read_rope(
    parameters: Mapping[str, Any], head_dim: int, max_positions: int, *, partial: bool = False
) -> tuple[Rope, int]:
    """The frequencies that `rope_parameters` (or `rope_scaling`) describe, and the context they cover.

    `partial` is for the families in which transformers applies `partial_rotary_factor`.
    """
    fields = Fields(parameters).with_defaults(
        rope_type=parameters.get("type", "default"), original_max_position_embeddings=max_positions
    )
    known = {*_COMMON_FIELDS, *_FIELDS_OF_TYPE.get(str(fields.get("rope_type")), ())}
    if refused := sorted(parameters.keys() & _REFUSED_FIELDS - known):
        raise ValueError(f"In config.json, the rope setting {refused[0]} is not supported.")
    if not partial and fields.get("rope_type") != "proportional":
        fields.require("partial_rotary_factor", 1.0)
    if (share := fields.optional_number("partial_rotary_factor") or 1.0) > 1:
        raise fields.invalid("partial_rotary_factor", "at most 1")
    if fields.get("rope_type") != "proportional":
        head_dim = int(head_dim * share)
    if head_dim % 2 or not head_dim:
        raise ValueError(
            f"In config.json, head_dim leaves {head_dim} elements to rotate, but they must make whole pairs."
        )
    frequencies = fields.number("rope_theta") ** -(np.arange(0, head_dim, 2) / head_dim)
    original = fields.size("original_max_position_embeddings")
    magnitude, short = 1.0, None
    match fields.get("rope_type"):
        case "default":
            factor, stretched = 1.0, np.zeros_like(frequencies)
        case "linear":
            factor, stretched = fields.number("factor"), np.ones_like(frequencies)
            max_positions = max(max_positions, int(original * factor))
        case "proportional":  # the slowest pairs stay still
            factor, stretched = fields.optional_number("factor") or 1.0, np.ones_like(frequencies)
            frequencies[int(share * head_dim // 2) :] = 0
        case "llama3":
            low, high = fields.number("low_freq_factor"), fields.number("high_freq_factor")
            turns = original * frequencies / (2 * math.pi)
            factor, stretched = fields.number("factor"), 1 - _ramp(turns, low, high)
        case "yarn":
            factor = fields.optional_number("factor") or max_positions / original
            stretched, magnitude = _yarn_ramp(fields, head_dim, original), _yarn_magnitude(fields, factor)
            max_positions = max(max_positions, int(original * factor))
        case "longrope":
            short = original, tuple((frequencies / _factors(fields, "short_factor", head_dim // 2)).tolist())
            frequencies /= _factors(fields, "long_factor", head_dim // 2)
            factor, stretched = 1.0, np.zeros_like(frequencies)
            magnitude = _longrope_magnitude(fields, max_positions)
        case _:
            raise fields.invalid("rope_type", f"one of {', '.join(_FIELDS_OF_TYPE)}")
    for name in sorted(parameters.keys() - known):
        _logger.warning("In config.json, the rope setting %r has no effect, as in transformers.", name)
    frequencies *= stretched / factor + (1 - stretched)
    return Rope(frequencies=tuple(frequencies.tolist()), magnitude=magnitude, short=short), max_positions


def _ramp(x: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.asarray(np.clip((x - low) / ((high - low) or 1e-3), 0, 1))


def _yarn_ramp(fields: Fields, head_dim: int, original: int) -> np.ndarray:
    if fields.number("rope_theta") <= 1:
        raise fields.invalid("rope_theta", "a number above 1")

    def index_that_turns(times: float) -> float:
        return head_dim / 2 * math.log(original / (times * 2 * math.pi), fields.number("rope_theta"))

    low = index_that_turns(fields.optional_number("beta_fast") or 32)
    high = index_that_turns(fields.optional_number("beta_slow") or 1)
    if fields.with_defaults(truncate=True).flag("truncate"):
        low, high = math.floor(low), math.ceil(high)
    return _ramp(np.arange(head_dim // 2), max(low, 0), min(high, head_dim - 1))


def _yarn_magnitude(fields: Fields, factor: float) -> float:
    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if given := fields.optional_number("attention_factor"):
        return given
    if fields.get("mscale") and fields.get("mscale_all_dim"):
        return magnitude(fields.number("mscale")) / magnitude(fields.number("mscale_all_dim"))
    return magnitude(1)


def _factors(fields: Fields, name: str, count: int) -> np.ndarray:
    factors = fields.get(name)
    if not isinstance(factors, list) or len(factors) != count:
        raise fields.invalid(name, f"a list of {count} numbers")
    return np.array([Fields({name: factor}).number(name) for factor in factors])


def _longrope_magnitude(fields: Fields, max_positions: int) -> float:
    original = fields.size("original_max_position_embeddings", minimum=2)
    factor = max(fields.optional_number("factor") or max_positions / original, 1)
    return fields.optional_number("attention_factor") or math.sqrt(1 + math.log(factor, original))


def for_context(config: DecoderConfig, length: int) -> DecoderConfig:
    """Settles LongRoPE's choice of frequencies for sequences of up to `length` tokens."""
    layers, max_model_len = list(config.layers), config.max_model_len
    for index, layer in enumerate(layers):
        if (rope := layer.rope) and rope.short:
            limit, frequencies = rope.short
            if length <= limit:
                rope, max_model_len = replace(rope, frequencies=frequencies), min(limit, max_model_len)
            layers[index] = replace(layer, rope=replace(rope, short=None))
    return replace(config, layers=tuple(layers), max_model_len=max_model_len)


def rotation_at(positions: jax.Array, rope: Rope, platform: str | None) -> Rotation:
    """Once a step. Left alone, XLA would fuse the trigonometry into every head of every layer."""
    angles = positions.astype(jnp.float32)[:, None] * np.array(rope.frequencies, np.float32)
    both = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=1) * rope.magnitude
    if platform == "cpu":  # jax 0.10 drops barriers before it fuses for a CPU, but never fuses a product
        both = jnp.matmul(both, np.eye(both.shape[1], dtype=np.float32), precision="highest")
    cos, sin = jnp.split(jax.lax.optimization_barrier(both)[:, None], 2, axis=-1)
    if rope.query_growth is None:
        return Rotation(cos, sin)
    rate, period = rope.query_growth
    return Rotation(cos, sin, 1 + rate * jnp.log1p((positions // period).astype(jnp.float32))[:, None, None])


def rotate(x: jax.Array, rotation: Rotation) -> jax.Array:
    """Rotates the start of [tokens, heads, head_dim], pairing each element of its first half with one of
    its second.
    """
    cos, sin, pairs = rotation.cos, rotation.sin, rotation.cos.shape[-1]
    sizes = [size for size in (pairs, pairs, x.shape[-1] - 2 * pairs) if size]
    first, second, *still = jax.lax.split(x.astype(jnp.float32), sizes, axis=x.ndim - 1)
    parts = [first * cos - second * sin, second * cos + first * sin, *still]
    return jnp.concatenate(parts, axis=-1).astype(x.dtype)


def rotate_queries(q: jax.Array, rotation: Rotation) -> jax.Array:
    if rotation.query_scale is None:
        return rotate(q, rotation)
    return (rotate(q.astype(jnp.float32), rotation) * rotation.query_scale).astype(q.dtype)
