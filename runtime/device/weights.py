"""The weights that an engine runs with: loaded by itself, or borrowed from a trainer."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pagejax.models.causal_lm import Params, check_shapes


class Weights:
    """A caller's arrays are used in place where they already fit, and are never donated or changed."""

    def __init__(self, abstract: Params, load: Callable[[], Params], params: Params | None) -> None:
        self.version = 0
        self._abstract = abstract
        self._load: Callable[[], Params] | None = None  # set while loading again would give the same weights
        self._leaves: list[jax.Array] | None = None
        self._watched: list[jax.Array] = []  # all that a caller holds, and so could delete under the engine
        self._is_lent = False
        if params is None:
            self._load = load
            self.restore()
        else:
            self._adopt(params)

    def leaves(self) -> list[jax.Array]:
        """What the programs take: flattening the tree in every step would slow its dispatch."""
        if self._leaves is None:
            raise RuntimeError("sleep(level=2) released the weights. Call update_params or wake_up first.")
        if any(map(_is_deleted, self._watched)):
            raise RuntimeError(
                "The weights that this engine uses were donated or deleted, probably by a training step. "
                "Call update_params with the new ones first."
            )
        return self._leaves

    def lend(self) -> Params:
        """A new tree of the engine's own arrays."""
        leaves = self.leaves()
        if not self._is_lent:
            self._watched, self._is_lent = self._watched + leaves, True
        params: Params = jax.tree.unflatten(jax.tree.structure(self._abstract), leaves)
        return params

    def update(self, params: Params) -> None:
        """Keeps the old weights if the new ones are refused."""
        self._adopt(params)
        self._load = None
        self.version += 1

    def release(self) -> None:
        self._leaves, self._watched, self._is_lent = None, [], False

    def restore(self) -> None:
        if self._leaves is None:
            if self._load is None:
                raise RuntimeError("sleep(level=2) released your weights. Call update_params before wake_up.")
            self._leaves = jax.tree.leaves(self._load())

    def _adopt(self, params: Params) -> None:
        leaves, targets = _checked_leaves(self._abstract, params), jax.tree.leaves(self._abstract)
        borrowed = [leaf for leaf, target in zip(leaves, targets, strict=True) if _fits(leaf, target)]
        self._leaves, self._watched, self._is_lent = _place(leaves, targets), borrowed, False


def bytes_to_place(abstract: Params, params: Params | None) -> int:
    """The memory per device that the weights will take beyond what the caller's arrays already do."""
    targets = jax.tree.leaves(abstract)
    if params is not None:
        leaves = _checked_leaves(abstract, params)
        targets = [target for leaf, target in zip(leaves, targets, strict=True) if not _fits(leaf, target)]
    return sum(math.prod(t.sharding.shard_shape(t.shape)) * t.dtype.itemsize for t in targets)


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


def _checked_leaves(abstract: Params, params: Params) -> list[Any]:
    """The leaves of `params` in the order of `abstract`, whose names and shapes they must have."""
    expected, given = _by_name(abstract), _by_name(params)
    for name, leaf in given.items():
        if not isinstance(leaf, jax.Array | np.ndarray) or not jnp.issubdtype(leaf.dtype, np.floating):
            raise ValueError(f"params {name} must be an array of floats, not {getattr(leaf, 'dtype', leaf)}.")
        if isinstance(leaf, jax.Array) and leaf.is_deleted():
            raise ValueError(f"params {name} was donated or deleted.")
    found, wanted = ({name: leaf.shape for name, leaf in tree.items()} for tree in (given, expected))
    check_shapes(found, wanted, "The params tree")
    return [given[name] for name in expected]


def _by_name(tree: Params) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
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
