"""The weights as the step reads them. The params tree is their public form, and never follows this one."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding

from pagejax.models.causal_lm import CausalLM, Params, flatten, unflatten, variables
from pagejax.models.decoder import Decoder
from pagejax.models.source import BoundModel

StepWeights = list[jax.Array]
"""Flat, because flattening a tree in every step would slow its dispatch."""

_FUSED = {".qkv_proj": (".q_proj", ".k_proj", ".v_proj"), ".gate_up_proj": (".gate_proj", ".up_proj")}

_Shapes = tuple[jax.ShapeDtypeStruct, ...]


class StepForm:
    """The map between a bound model's params and its step's weights.

    With `fuse`, the projections that share an input become one, each device's shards end to end.
    """

    def __init__(self, model: BoundModel, fuse: bool = False) -> None:
        self._public = flatten(model.abstract_params)
        self._module = model.module(model.abstract_params)
        if fuse:
            self._module = _fused_module(self._module)
        # For each weight of the step, the params that it is made of.
        self._parts = {name: _parts_of(name) if fuse else (name,) for name in sorted(variables(self._module))}
        self.copied = frozenset(self._public.keys() - self._parts.keys())
        self.abstract = [_joined_shape(self._shapes(parts)) for parts in self._parts.values()]

    def from_params(self, params: Params, *, consume: bool = False) -> StepWeights:
        """`params` has the dtypes and shardings of the model's `abstract_params`.

        `consume` deletes each array once it is copied, so that the model is never held twice.
        """
        leaves, weights = flatten(params), []
        for parts in self._parts.values():
            arrays = [leaves[part] for part in parts]
            if len(parts) == 1:
                weights += arrays
                continue
            with jax.set_mesh(None):  # the caller's may be active
                weights.append(_joiner(self._shapes(parts))(*arrays).block_until_ready())
            for array in arrays if consume else ():
                array.delete()
        return weights

    def to_params(self, weights: StepWeights) -> Params:
        leaves: dict[str, jax.Array] = {}
        with jax.set_mesh(None):
            for parts, weight in zip(self._parts.values(), weights, strict=True):
                arrays = [weight] if len(parts) == 1 else _splitter(self._shapes(parts))(weight)
                leaves.update(zip(parts, arrays, strict=True))
        return unflatten(dict(sorted(leaves.items())))

    def module(self, weights: Sequence[jax.Array | jax.ShapeDtypeStruct]) -> CausalLM:
        """The step's module over these arrays, tracers or shapes."""
        return self._module.with_params(unflatten(dict(zip(self._parts, weights, strict=True))))

    def _shapes(self, parts: tuple[str, ...]) -> _Shapes:
        return tuple(self._public[part] for part in parts)


def can_fuse(module: CausalLM) -> TypeGuard[Decoder]:
    return type(module) is Decoder


def _fused_module(module: CausalLM) -> CausalLM:
    if not can_fuse(module):
        raise ValueError("fuse_weights is for the built-in families. Leave it out for a model of your own.")
    config, layout = module.config, module.layout
    # KV heads that are too few to shard are replicated, and cannot join the sharded queries.
    fuse_qkv = layout.num_shards("kv_heads") == layout.num_shards("heads")
    return nnx.eval_shape(lambda: Decoder(config, fuse_qkv=fuse_qkv, fuse_mlp=True)).with_layout(layout)


def _parts_of(name: str) -> tuple[str, ...]:
    for fused, parts in _FUSED.items():
        if fused in name:
            return tuple(name.replace(fused, part) for part in parts)
    return (name,)


def _output_axis(parts: _Shapes) -> int:
    """Dense weights are [out, in] and biases [out], but the experts' are [experts, in, out]."""
    return 2 if parts[0].ndim == 3 else 0


def _joined_shape(parts: _Shapes) -> jax.ShapeDtypeStruct:
    if len(parts) == 1:
        return parts[0]
    shape, axis = list(parts[0].shape), _output_axis(parts)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return jax.ShapeDtypeStruct(shape, parts[0].dtype, sharding=parts[0].sharding)


@functools.lru_cache(maxsize=32)
def _joiner(parts: _Shapes) -> Callable[..., jax.Array]:
    return _on_each_device(lambda *shards: jnp.concatenate(shards, _output_axis(parts)), parts[0].sharding)


@functools.lru_cache(maxsize=32)
def _splitter(parts: _Shapes) -> Callable[[jax.Array], list[jax.Array]]:
    axis, sharding = _output_axis(parts), parts[0].sharding
    edges = list(itertools.accumulate(sharding.shard_shape(part.shape)[axis] for part in parts[:-1]))
    return _on_each_device(lambda shard: jnp.split(shard, edges, axis), sharding)


def _on_each_device(function: Callable[..., Any], sharding: NamedSharding) -> Callable[..., Any]:
    sharded = jax.shard_map(function, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec)
    return jax.jit(sharded, out_shardings=sharding)
