"""The engine's ("data", "tensor") mesh, and how a caller's own mesh is read as one."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from pagejax.errors import check_int
from pagejax.models import Params
from pagejax.runtime.values.options import EngineOptions

_SIZES = ("data_parallel_size", "tensor_parallel_size")
_TENSOR_AXIS_NAMES = ("tensor", "tp", "model")


def make_mesh(options: EngineOptions, devices: Sequence[Any] | None) -> Mesh:
    shape = (options.data_parallel_size, options.tensor_parallel_size)
    available = list(jax.devices() if devices is None else devices)
    if devices is None and math.prod(shape) < len(available):  # each process then has an engine of its own
        devices = available = list(jax.local_devices())
    if math.prod(shape) > len(available):
        hint = " On a CPU, set JAX_NUM_CPU_DEVICES before importing JAX." * (available[0].platform == "cpu")
        raise ValueError(
            f"data_parallel_size x tensor_parallel_size is {shape[0]} x {shape[1]}, "
            f"but there are only {len(available)} devices.{hint}"
        )
    if devices is None and math.prod(shape) == len(available):
        grid = jax.make_mesh(shape, ("data", "tensor")).devices  # follows the interconnect
    else:
        grid = np.array(available[: math.prod(shape)]).reshape(shape)
    return Mesh(grid, ("data", "tensor"), axis_types=(jax.sharding.AxisType.Auto,) * 2)


def devices_and_sizes(
    mesh: Mesh | None, params: Params | None, options: Mapping[str, Any]
) -> tuple[list[Any] | None, dict[str, int]]:
    """The devices, rank by rank, and the parallel sizes that `options` leaves open.

    The tensor axis is the one with a usual name for it, or else the last of several. All others are data.
    """
    given = {name: check_int(name, options[name], 1) for name in _SIZES if name in options}
    if mesh is None:
        mesh = _mesh_of(params)
        if mesh is None or not _can_fill(mesh.size, list(given.values())):
            return None, {}
    if not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}.")
    grid = mesh.devices
    if named := [axis for axis, name in enumerate(mesh.axis_names) if name in _TENSOR_AXIS_NAMES]:
        grid = np.moveaxis(grid, named[0], -1)
    tensor = grid.shape[-1] if named or grid.ndim > 1 else 1
    if given:
        tensor = given.get(_SIZES[1]) or max(1, mesh.size // given[_SIZES[0]])
    data = given.get(_SIZES[0], mesh.size // tensor)
    if data * tensor != mesh.size:
        raise ValueError(f"The mesh has {mesh.size} devices, which {given} cannot fill.")
    return list(grid.flat), dict(zip(_SIZES, (data, tensor), strict=True))


def _can_fill(num_devices: int, sizes: list[int]) -> bool:
    return math.prod(sizes) == num_devices if len(sizes) == 2 else num_devices % math.prod(sizes) == 0


def _mesh_of(params: Params | None) -> Mesh | None:
    for leaf in jax.tree.leaves(params):
        if isinstance(leaf, jax.Array):
            mesh = getattr(leaf.sharding, "mesh", None)
            return mesh or Mesh(sorted(leaf.sharding.device_set, key=lambda d: d.id), ("data",))
    return None
