"""An actor's state as the engine takes it: Tunix's Llama, Qwen and Gemma, with or without qwix's adapters."""

import math
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from pagejax.models import Params
from pagejax.models.causal_lm import flatten, unflatten
from pagejax.runtime.tunix.actor import TunixActor

State = nnx.State[Any, Any]


class _Layout(NamedTuple):
    """The weights of ours that one of Tunix's holds, one after the other."""

    names: list[str]
    input_axes: tuple[int, ...]  # of a projection. What has none is stored as we store it.


# By a pattern of Tunix's name, less the layer's number.
_LAYOUTS = {
    r"embedder\.input_embedding": ("embed_tokens.weight", ()),
    r"lm_head\.w": ("lm_head.weight", (0,)),
    r"final_norm\.(w|scale)": ("norm.weight", ()),
    r"mlp\.(\w+_proj|router)\.kernel": (r"mlp.\1.weight", (0,)),
    # Llama and Qwen
    r"attn\.([qkv]_proj)\.w": (r"self_attn.\1.weight", (0,)),
    r"attn\.o_proj\.w": ("self_attn.o_proj.weight", (0, 1)),
    r"attn\.([qkv])_bias": (r"self_attn.\1_proj.bias", ()),
    r"attn\.([qk]_norm)\.w": (r"self_attn.\1.weight", ()),
    r"input_layernorm\.w": ("attn_norm.weight", ()),
    r"post_attention_layernorm\.w": ("mlp_norm.weight", ()),
    r"mlp\.(\w+_proj)": (r"mlp.experts.\1", ()),
    # Gemma
    r"attn\.q_einsum\.w": ("self_attn.q_proj.weight", (1,)),
    r"attn\.kv_einsum\.w": ("self_attn.k_proj.weight self_attn.v_proj.weight", (2,)),
    r"attn\.qkv_einsum\.w": ("self_attn.q_proj.weight self_attn.k_proj.weight self_attn.v_proj.weight", (2,)),
    r"attn\.attn_vec_einsum\.w": ("self_attn.o_proj.weight", (0, 1)),
    r"attn\._([qk])(uery|ey)_norm\.scale": (r"self_attn.\1_norm.weight", ()),
    r"pre_attention_norm\.scale": ("attn_norm.weight", ()),
    r"post_(attn|attention)_norm\.scale": ("attn_output_norm.weight", ()),
    r"pre_ffw_norm\.scale": ("mlp_norm.weight", ()),
    r"post_ffw_norm\.scale": ("mlp_output_norm.weight", ()),
}
_LAYER = re.compile(r"(layers\.\d+\.|)(.*)")


def base_params(actor: nnx.Module, state: State) -> Params:
    """From the part of the actor's state that is no adapter."""
    if isinstance(actor, TunixActor):
        return unflatten(flatten(state["model"]))
    return unflatten(_converted(flatten(state)))


def adapter(actor: nnx.Module, state: State) -> State:
    """From the actor's `nnx.LoRAParam`s."""
    if isinstance(actor, TunixActor):
        return nnx.State(state["model"])
    factors: dict[Any, Any] = {}
    for name, (a, b) in _converted_factors(flatten(state)).items():
        weight, own_name = name
        rule = _qwix_rule(actor, weight)
        factors[own_name, "lora", "lora_a"] = nnx.LoRAParam(a)
        factors[own_name, "lora", "lora_b"] = nnx.LoRAParam(b, alpha=rule.alpha)
    return nnx.from_flat_state(factors)


def _layout(name: str) -> _Layout:
    layer, rest = _LAYER.findall(name)[0]
    for pattern, (names, input_axes) in _LAYOUTS.items():
        if match := re.fullmatch(pattern, rest):
            return _Layout([layer + each for each in match.expand(names).split()], input_axes)
    raise ValueError(
        f"PagejaxRollout has no place for the actor's {name}. It reads Tunix's Llama 3, Qwen2, Qwen3, "
        "Gemma 2 and Gemma 3, without vision or qwix's quantisation. For any other model, train a "
        "TunixActor(load_model(name))."
    )


@jax.jit
def _converted(weights: dict[str, jax.Array]) -> dict[str, jax.Array]:
    converted: dict[str, jax.Array] = {}
    for name, weight in weights.items():
        names, axes = _layout(name)
        if axes:
            size_in = math.prod(weight.shape[axis] for axis in axes)
            weight = jnp.moveaxis(weight, axes, range(-len(axes), 0)).reshape(-1, size_in)
        converted |= dict(zip(names, jnp.split(weight, len(names)), strict=True))
    return converted


@jax.jit
def _converted_factors(factors: dict[str, jax.Array]) -> dict[tuple[str, str], tuple[jax.Array, jax.Array]]:
    """By Tunix's weight and our layer. qwix puts a weight's input axes in A, and its other axes in B."""
    converted = {}
    for weight in {re.sub(r"_lora_[ab]$", "", name) for name in factors}:
        names = _layout(weight).names
        a, b = factors[f"{weight}_lora_a"], factors[f"{weight}_lora_b"]
        for name, part in zip(names, jnp.split(b.reshape(a.shape[-1], -1), len(names), axis=1), strict=True):
            converted[weight, name.removesuffix(".weight")] = a.reshape(-1, a.shape[-1]), part
    return converted


def _qwix_rule(actor: Any, weight: str) -> Any:
    """An adapter's alpha is nowhere in the state, and qwix has no public way to its rules."""
    *path, leaf = weight.split(".")
    operation = "dot_general" if leaf == "kernel" else "einsum"
    return next(
        rule
        for rule in actor._qwix_provider._rules
        if re.fullmatch(rule.module_path, "/".join(path)) and operation in (rule.op_names or [operation])
    )
