"""The weights as the step reads them. The params tree is their public form, and never follows this one."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding

from pagejax.models.causal_lm import CausalLM, Params, flatten, unflatten, variables
from pagejax.models.decoder import Decoder
from pagejax.models.quantization import float_target
from pagejax.models.sharding import target_on, whole_groups
from pagejax.models.source import BoundModel
from pagejax.pallas_kernels.matmul.quantized.weight import QuantizedWeight

StepWeights = list[jax.Array]
"""Flat, because flattening a tree in every step would slow its dispatch."""

_FUSED = {
    ".qkv_proj": (".q_proj", ".k_proj", ".v_proj"),
    ".qkvz_proj": (".q_proj", ".k_proj", ".v_proj", ".z_proj"),
    ".ba_proj": (".b_proj", ".a_proj"),
    ".gate_up_proj": (".gate_proj", ".up_proj"),
}

_LOADING_ROUNDS = 8  # each may open a whole checkpoint

_Targets = tuple[Any, ...]  # of a ShapeDtypeStruct, or a QuantizedWeight of such


class StepForm:
    """The map between a bound model's params and its step's weights.

    With `fuse`, the projections that share an input become one, each device's shards end to end. Where the
    edge of a shard or a part cuts a quantised weight's group, its scale is repeated for smaller groups.
    """

    def __init__(self, model: BoundModel, fuse: bool = False) -> None:
        public = flatten(model.abstract_params)
        self._module = model.module(model.abstract_params)
        self._module.eval()  # type: ignore[no-untyped-call]  # of this copy
        if fuse:
            self._module = _fused_module(self._module, public)
        # For each weight of the step, the params that it is made of.
        names = sorted(variables(self._module))
        self._parts = {name: (name,) if name in public else _parts_of(name) for name in names}
        self._targets = {name: tuple(public[part] for part in parts) for name, parts in self._parts.items()}
        with jax.set_mesh(None):  # the caller's may be active
            own = {name: _joined(targets) for name, targets in self._targets.items()}
        self.copied = frozenset(name for name in public if name not in own or own[name] != public[name])
        self.abstract, self._structure = jax.tree.flatten(own)

    def from_params(self, params: Params) -> StepWeights:
        """`params` has the dtypes and shardings of the model's `abstract_params`."""
        return jax.tree.leaves(self._join(flatten(params), list(self._parts), consume=False))

    def load(self, read: Callable[[list[str]], dict[str, Any]]) -> StepWeights:
        """`read` gives params by name, and the model is never held twice.

        What is joined comes first, in rounds, so that later arrays fill the holes that its parts leave.
        A GPU's allocator moves nothing, and the holes of all layers at once would take half a card.
        """
        joined = [name for name, parts in self._parts.items() if parts[0] in self.copied]
        rounds = [joined[first::_LOADING_ROUNDS] for first in range(_LOADING_ROUNDS)]
        weights: dict[str, Any] = {}
        for names in filter(None, [*rounds, [name for name in self._parts if name not in joined]]):
            weights |= self._join(read([part for name in names for part in self._parts[name]]), names, True)
        return jax.tree.leaves(weights)

    def _join(self, public: dict[str, Any], names: list[str], consume: bool) -> dict[str, Any]:
        weights = {}
        for name in names:
            given = [public[part] for part in self._parts[name]]
            if self._parts[name][0] not in self.copied:
                [weights[name]] = given
                continue
            with jax.set_mesh(None):  # the caller's may be active
                weights[name] = jax.block_until_ready(_joiner(self._targets[name])(*given))
            for array in jax.tree.leaves(given) if consume else ():
                array.delete()
        return weights

    def parts(self, name: str) -> tuple[str, ...]:
        """The params that this weight of the step is made of."""
        return self._parts[name]

    def to_params(self, weights: StepWeights) -> Params:
        public: dict[str, Any] = {}
        with jax.set_mesh(None):
            for name, weight in jax.tree.unflatten(self._structure, weights).items():
                parts = self._parts[name]
                split = _splitter(self._targets[name])(weight) if parts[0] in self.copied else [weight]
                public.update(zip(parts, split, strict=True))
        return unflatten(dict(sorted(public.items())))

    def module(self, weights: Sequence[jax.Array | jax.ShapeDtypeStruct]) -> CausalLM:
        """The step's module over these arrays, tracers or shapes."""
        return self._module.with_params(unflatten(jax.tree.unflatten(self._structure, weights)))


def can_fuse(module: CausalLM) -> bool:
    """Fusing builds the module anew, so it must be a built-in one that nobody has changed."""
    return type(module) is Decoder and _kinds(module) == _kinds(
        nnx.eval_shape(lambda: Decoder(module.config))
    )


def _fused_module(module: CausalLM, public: dict[str, Any]) -> CausalLM:
    if type(module) is not Decoder:
        raise ValueError("fuse_weights is for the built-in families. Leave it out for a model of your own.")
    config, layout = module.config, module.layout
    if not can_fuse(module):
        raise ValueError("fuse_weights would undo the changes to this module's layers. Leave it out.")
    # KV heads that are too few to shard are replicated, and cannot join the sharded queries.
    fuse_qkv = layout.num_shards("kv_heads") == layout.num_shards("heads") and _can_join(public, ".qkvz_proj")
    fuse_mlp = _can_join(public, ".gate_up_proj")
    return nnx.eval_shape(lambda: Decoder(config, fuse_qkv=fuse_qkv, fuse_mlp=fuse_mlp)).with_layout(layout)


def _kinds(module: nnx.Module) -> dict[Any, type]:
    return {path: type(part) for path, part in nnx.iter_modules(module)}


def _parts_of(name: str) -> tuple[str, ...]:
    for fused, parts in _FUSED.items():
        if fused in name:
            return tuple(name.replace(fused, part) for part in parts)
    return (name,)


def _can_join(public: dict[str, Any], fused: str) -> bool:
    """Whether, in every layer, the parts of this fused weight differ in nothing but their rows."""
    first, *_ = _FUSED[fused]
    for name in (name for name in public if first in name):
        parts = [public[part] for part in _parts_of(name.replace(first, fused)) if part in public]
        if len(set(map(_all_but_rows, parts))) > 1:
            return False
    return True


def _all_but_rows(part: Any) -> Hashable:
    if not isinstance(part, QuantizedWeight):
        return None
    if part.order is not None or part.input_scale is not None:
        return object()  # each part reads the input in a way of its own
    form: Hashable = jax.tree.map(lambda leaf: leaf.dtype, part.replace(group_shape=(1, part.group_shape[1])))
    return form


def _float_sharding(target: Any) -> NamedSharding:
    sharding: NamedSharding = (
        float_target(target) if isinstance(target, QuantizedWeight) else target
    ).sharding
    return sharding


@functools.lru_cache(maxsize=64)
def _regrouped(parts: _Targets) -> _Targets:
    """Quantised parts in common groups, which neither a shard's edge nor a part's cuts."""
    if not isinstance(parts[0], QuantizedWeight):
        return parts
    sharding = _float_sharding(parts[0])
    rows, columns = whole_groups(parts[0], sharding)
    if len(parts) > 1:
        # A scale for a whole tensor becomes one for each row, which every kernel reads.
        heights = [part.group_shape[0] if part.scales.shape[-2] > 1 else 1 for part in parts]
        rows = math.gcd(*heights, *(_shard_width(part) for part in parts))
    regroup = functools.partial(QuantizedWeight.regrouped, group_shape=(rows, columns))
    return tuple(target_on(jax.eval_shape(regroup, part), sharding) for part in parts)


def _output_axis(weight: Any) -> int:
    """Of its arrays. Float weights are [out, in], biases [out], and the experts' [experts, in, out]."""
    return -2 if isinstance(weight, QuantizedWeight) or weight.ndim == 2 else -1


def _shard_width(part: Any) -> int:
    leaf = jax.tree.leaves(part)[0]
    return int(leaf.sharding.shard_shape(leaf.shape)[_output_axis(part)])


def _concatenate(*weights: Any) -> Any:
    if len(weights) == 1:
        return weights[0]
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, _output_axis(weights[0])), *weights)


def _regroup_as(weights: Sequence[Any], targets: _Targets) -> list[Any]:
    pairs = zip(weights, targets, strict=True)
    return [w.regrouped(t.group_shape) if isinstance(w, QuantizedWeight) else w for w, t in pairs]


@functools.lru_cache(maxsize=64)
def _joined(parts: _Targets) -> Any:
    own = _regrouped(parts)
    return own[0] if len(own) == 1 else target_on(jax.eval_shape(_concatenate, *own), _float_sharding(own[0]))


@functools.lru_cache(maxsize=32)
def _joiner(parts: _Targets) -> Callable[..., Any]:
    own, joined = _regrouped(parts), _joined(parts)
    concatenate = _on_each_device(_concatenate, own, joined)
    return jax.jit(lambda *weights: concatenate(*_regroup_as(weights, own)), out_shardings=_shardings(joined))


@functools.lru_cache(maxsize=32)
def _splitter(parts: _Targets) -> Callable[[Any], list[Any]]:
    own, axis = list(_regrouped(parts)), _output_axis(parts[0])

    def split_shard(weight: Any) -> list[Any]:
        if len(own) == 1:
            return [weight]

        def split(array: jax.Array, *pieces: jax.ShapeDtypeStruct) -> list[jax.Array]:
            return list(
                lax.split(array, [p.sharding.shard_shape(p.shape)[axis] for p in pieces], array.ndim + axis)
            )

        return list(jax.tree.transpose(jax.tree.structure(weight), None, jax.tree.map(split, weight, *own)))

    split = _on_each_device(split_shard, (_joined(parts),), own)
    return jax.jit(lambda weight: _regroup_as(split(weight), parts), out_shardings=_shardings(list(parts)))


def _shardings(targets: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, targets)


def _on_each_device(function: Callable[..., Any], inputs: _Targets, outputs: Any) -> Callable[..., Any]:
    in_specs, out_specs = jax.tree.map(lambda leaf: leaf.sharding.spec, (inputs, outputs))
    return jax.shard_map(
        function, mesh=_float_sharding(inputs[0]).mesh, in_specs=in_specs, out_specs=out_specs
    )
