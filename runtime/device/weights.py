"""The weights that an engine runs with: loaded by itself, or borrowed from a trainer."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from pagejax.errors import UnavailableError
from pagejax.models import BoundModel
from pagejax.models.causal_lm import Params, check_shapes, flatten, unflatten
from pagejax.models.quantization import float_target, quantizer
from pagejax.models.step_form import StepForm, StepWeights
from pagejax.pallas_kernels.matmul.quantized.weight import QuantizedWeight

AnyParams = Params | nnx.State[Any, Any] | nnx.Module


def as_params(weights: AnyParams) -> Params:
    return unflatten(flatten(weights)) if isinstance(weights, nnx.State | nnx.Module) else weights


class Weights:
    """A caller's arrays are used in place where they already fit, and are never donated or changed."""

    def __init__(self, model: BoundModel, form: StepForm, seed: int, params: Params | None) -> None:
        self.version = 0
        self._model, self._form, self._seed = model, form, seed
        self._are_the_models = params is None  # so that loading again would give the same weights
        self._weights: StepWeights | None = None
        self._watched: list[jax.Array] = []  # all that a caller holds, and so could delete under the engine
        self._is_lent = False
        self._input_scales: dict[str, jax.Array] = {}  # from calibration, which new floats do not bring
        if params is None:
            self.restore()
        else:
            self._adopt(params, version=0)

    def for_step(self) -> StepWeights:
        if self._weights is None:
            raise UnavailableError(
                "sleep(level=2) released the weights. Call update_params or wake_up first."
            )
        if any(map(_is_deleted, self._watched)):
            raise UnavailableError(
                "The weights that this engine uses were donated or deleted, probably by a training step. "
                "Call update_params with the new ones first."
            )
        return self._weights

    def lend(self) -> Params:
        """A new tree of the engine's own arrays, and of copies of those that it has fused."""
        weights = self.for_step()
        if not self._is_lent:
            self._watched, self._is_lent = self._watched + weights, True
        return self._form.to_params(weights)

    def update(self, params: Params) -> None:
        """Keeps the old weights if the new ones are refused."""
        self._adopt(params, self.version + 1)

    def release(self) -> None:
        self._weights, self._watched, self._is_lent = None, [], False

    def restore(self) -> None:
        if self._weights is None:
            if not self._are_the_models:
                raise UnavailableError(
                    "sleep(level=2) released your weights. Call update_params before wake_up."
                )
            self._weights = self._form.load(self._read)

    def _read(self, names: list[str]) -> dict[str, Any]:
        abstract = flatten(self._model.abstract_params)
        part = dataclasses.replace(self._model, abstract_params=unflatten({n: abstract[n] for n in names}))
        params = flatten(part.load_params(self._seed))
        self._input_scales |= _input_scales(params)
        return params

    def _adopt(self, params: Params, version: int) -> None:
        abstract = self._model.abstract_params
        targets, given = by_name(abstract), _checked(abstract, params)
        borrowed = [array for array, _ in _borrowed(targets, given, self._form)]
        given |= {
            name: self._quantized(name, given[name], targets[name]) for name in _to_quantize(targets, given)
        }
        leaves, structure = jax.tree.flatten(targets)
        placed = jax.tree.unflatten(structure, _place(jax.tree.leaves(given), leaves))
        weights, self._input_scales = self._form.from_params(unflatten(placed)), _input_scales(placed)
        self._are_the_models = self._is_lent = False
        self._weights, self._watched, self.version = weights, borrowed, version

    def _quantized(self, name: str, floats: Any, target: QuantizedWeight) -> QuantizedWeight:
        """Waits for each weight, so that only one is ever held cast or resharded."""
        if target.input_scale is not None and name not in self._input_scales:
            raise ValueError(
                f"params {name} is a float, but this checkpoint's format needs a calibrated input scale for "
                "it. Start without params and then call update_params, which keeps the checkpoint's scales."
            )
        (placed,) = _place([floats], [float_target(target)])
        with jax.set_mesh(None):
            weight = quantizer(target)(placed).replace(input_scale=self._input_scales.get(name))
        jax.block_until_ready(weight)
        return weight


def bytes_to_place(abstract: Params, params: Params | None, form: StepForm) -> int:
    """The memory per device that the weights will take beyond what the caller's arrays already do."""
    borrowed = [] if params is None else _borrowed(by_name(abstract), _checked(abstract, params), form)
    return sum(map(_shard_bytes, form.abstract)) - sum(_shard_bytes(target) for _, target in borrowed)


def _shard_bytes(target: jax.ShapeDtypeStruct) -> int:
    return int(math.prod(target.sharding.shard_shape(target.shape)) * target.dtype.itemsize)


def _borrowed(
    targets: dict[str, Any], given: dict[str, Any], form: StepForm
) -> list[tuple[jax.Array, jax.ShapeDtypeStruct]]:
    """The caller's arrays that the step reads where they are, and their targets."""
    names = targets.keys() - form.copied - set(_to_quantize(targets, given))
    leaves = (jax.tree.leaves({name: tree[name] for name in names}) for tree in (given, targets))
    return [(leaf, target) for leaf, target in zip(*leaves, strict=True) if _fits(leaf, target)]


def _to_quantize(targets: dict[str, Any], given: dict[str, Any]) -> list[str]:
    return [name for name in targets if _is_quantized(targets[name]) and not _is_quantized(given[name])]


def _input_scales(weights: dict[str, Any]) -> dict[str, jax.Array]:
    """Copies, which outlive sleep and a trainer's donation."""
    scales = {name: weight.input_scale for name, weight in weights.items() if _is_quantized(weight)}
    with jax.set_mesh(None):
        return {name: jnp.copy(scale) for name, scale in scales.items() if scale is not None}


def _is_quantized(weight: Any) -> bool:
    return isinstance(weight, QuantizedWeight)


def _is_deleted(array: jax.Array) -> bool:
    return array.is_deleted()


def _fits(leaf: Any, target: jax.ShapeDtypeStruct) -> bool:
    return (
        isinstance(leaf, jax.Array)
        and leaf.dtype == target.dtype
        and _equivalent(leaf.sharding, target.sharding, leaf.ndim)
    )


@functools.lru_cache(maxsize=256)
def _equivalent(first: jax.sharding.Sharding, second: jax.sharding.Sharding, ndim: int) -> bool:
    return first.is_equivalent_to(second, ndim)


def _checked(abstract: Params, params: Params) -> dict[str, Any]:
    """The weights of `params` by name. They must have the names and shapes of `abstract`."""
    expected, given = by_name(abstract), by_name(params)
    for name, weight in given.items():
        for leaf in jax.tree.leaves(weight):
            is_array = isinstance(leaf, jax.Array | np.ndarray)
            if not is_array or not (_is_quantized(weight) or jnp.issubdtype(leaf.dtype, np.floating)):
                raise ValueError(
                    f"params {name} must be an array of floats, not {getattr(leaf, 'dtype', leaf)}."
                )
            if isinstance(leaf, jax.Array) and leaf.is_deleted():
                raise ValueError(f"params {name} was donated or deleted.")
    found, wanted = ({name: leaf.shape for name, leaf in tree.items()} for tree in (given, expected))
    check_shapes(found, wanted, "The params tree")
    return {name: _in_form(name, given[name], target) for name, target in expected.items()}


def _in_form(name: str, weight: Any, target: Any) -> Any:
    """A float can be quantised, but a quantised weight must be in the form that the step was compiled for."""
    if not _is_quantized(weight):
        return weight
    weight = weight.replace(dtype=target.dtype)
    forms = [jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), each) for each in (weight, target)]
    if forms[0] != forms[1]:
        held = f"{target.kind} in groups of {target.group_shape}" if _is_quantized(target) else "floats"
        raise ValueError(
            f"params {name} is quantised ({weight.kind} in groups of {weight.group_shape}), but not in this "
            f"engine's form ({held}). Give floats, or open the engine with the same quantization."
        )
    return weight


def by_name(tree: Params) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree, is_leaf=_is_quantized)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _place(leaves: list[Any], targets: list[jax.ShapeDtypeStruct]) -> list[jax.Array]:
    """Casts and reshards. What is on the engine's devices in another form moves in one program."""
    placed, near, order = list(leaves), [], _device_order(targets[0].sharding)
    with jax.set_mesh(None):  # the caller's may be active
        for index, (leaf, target) in enumerate(zip(leaves, targets, strict=True)):
            if _fits(leaf, target):
                placed[index] = jax.device_put(leaf, target.sharding)
            elif _device_order(getattr(leaf, "sharding", None)) == order:
                near.append(index)
            else:  # sharing no buffer, which the trainer might donate
                placed[index] = jax.device_put(leaf.astype(target.dtype), target.sharding, may_alias=False)
        if near:
            convert = _converter(tuple(targets[index] for index in near))
            for index, array in zip(near, convert([leaves[index] for index in near]), strict=True):
                placed[index] = array
    return placed


@functools.lru_cache(maxsize=256)
def _device_order(sharding: jax.sharding.Sharding | None) -> tuple[Any, ...] | None:
    if isinstance(sharding, jax.sharding.NamedSharding):
        return tuple(sharding.mesh.devices.flat)
    return tuple(sharding.device_set) if sharding and len(sharding.device_set) == 1 else None


@functools.lru_cache(maxsize=16)
def _converter(targets: tuple[jax.ShapeDtypeStruct, ...]) -> Callable[[list[jax.Array]], list[jax.Array]]:
    def convert_params(arrays: list[jax.Array]) -> list[jax.Array]:
        return [array.astype(target.dtype) for array, target in zip(arrays, targets, strict=True)]

    return jax.jit(convert_params, out_shardings=[target.sharding for target in targets])
