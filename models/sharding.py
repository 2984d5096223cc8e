"""The one table that maps logical axes to the ("data", "tensor") mesh."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from pagejax.models.config import ModelShape
from pagejax.pallas_kernels.matmul.quantized.weight import QuantizedWeight, Weight

Axes = tuple[str | None, ...]  # a logical axis for each dimension; None is replicated
Rules = Mapping[str, tuple[str, ...]]

RULES: Rules = {
    "tokens": ("data",),
    "heads": ("tensor",),
    "kv_heads": ("tensor",),  # replicated when there are fewer than shards
    "mlp": ("tensor",),
    "vocab": ("tensor",),  # replicated when it does not divide
    "experts": (),
    "expert_mlp": ("tensor",),
}
EXPERT_PARALLEL_RULES: Rules = {**RULES, "experts": ("data", "tensor"), "expert_mlp": ()}


@dataclasses.dataclass(frozen=True)
class MeshLayout:
    """Where a module runs. Without a mesh it constrains nothing, and the caller's shardings decide."""

    mesh: Mesh | None = None
    rules: tuple[tuple[str, tuple[str, ...]], ...] = tuple((axis, ()) for axis in RULES)

    @property
    def platform(self) -> str | None:
        """The mesh's "cpu", "gpu" or "tpu", which for compile-only devices is not the default backend."""
        return None if self.mesh is None else str(self.mesh.devices.flat[0].platform)

    def mesh_axes(self, axis: str) -> tuple[str, ...]:
        return dict(self.rules)[axis]

    def num_shards(self, axis: str) -> int:
        return math.prod(self.mesh.shape[name] for name in self.mesh_axes(axis)) if self.mesh else 1

    def spec(self, *axes: str | None) -> PartitionSpec:
        return PartitionSpec(*(axis and (self.mesh_axes(axis) or None) for axis in axes))

    def constrain(self, x: jax.Array, *axes: str | None) -> jax.Array:
        if self.mesh is not None and self.mesh.size > 1:
            x = jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, self.spec(*axes)))
        return x

    def split(self, weight: Weight, axes: Axes) -> tuple[Weight, Any]:
        """What `shard_map` takes for a weight of these axes: the weight, and its specs."""
        spec = self.spec(*axes)
        if self.mesh is None or not isinstance(weight, QuantizedWeight):
            return weight, spec
        sharding = NamedSharding(self.mesh, spec)
        weight = weight.regrouped(whole_groups(weight, sharding))
        return weight, _specs(weight, sharding)


def target_on(weight: Any, sharding: Sharding) -> Any:
    """The shapes of a weight, float or quantised, with the shardings that follow from the float one's."""
    if not isinstance(weight, QuantizedWeight) or not isinstance(sharding, NamedSharding):
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), weight
        )
    return jax.tree.map(
        lambda leaf, spec: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding.update(spec=spec)),
        weight,
        _specs(weight, sharding),
    )


def whole_groups(weight: QuantizedWeight, sharding: NamedSharding) -> tuple[int, int]:
    """The largest groups that no shard cuts. One that spans its axis serves every shard as it is."""
    shard = _as_stored(sharding.shard_shape(weight.shape))
    rows, columns = (
        group if group >= size or part == size else math.gcd(group, part)
        for group, size, part in zip(weight.group_shape, weight.stored_shape[-2:], shard[-2:], strict=True)
    )
    return rows, columns


def _specs(weight: Any, sharding: NamedSharding) -> Any:
    """Scales are split as their values are, but replicated along an axis where a shard cuts a group."""
    spec = _as_stored((*sharding.spec, None, None, None)[: weight.ndim])
    shard = _as_stored(sharding.shard_shape(weight.shape))
    if weight.is_packed and shard[-1] % 2:
        raise ValueError(
            f"4-bit weights are packed in pairs, but a shard of one would have {shard[-1]} inputs. "
            "Lower tensor_parallel_size."
        )
    cuts = zip(spec[-2:], shard[-2:], weight.group_shape, strict=True)
    of_groups = PartitionSpec(*spec[:-2], *(None if part % group else axis for axis, part, group in cuts))
    specs = {
        "values": PartitionSpec(*spec),
        "scales": of_groups,
        "zero_points": of_groups,
        "order": PartitionSpec(*spec[:-2]),
        "input_scale": PartitionSpec(*spec[:-2]),
    }
    return weight.replace(**{name: own for name, own in specs.items() if getattr(weight, name) is not None})


def _as_stored(per_axis: tuple[Any, ...]) -> tuple[Any, ...]:
    """Quantised experts are [experts, out, in], and float ones [experts, in, out]."""
    return (per_axis[0], per_axis[2], per_axis[1]) if len(per_axis) == 3 else per_axis


def plan_layout(
    mesh: Mesh, shape: ModelShape, dimensions: Iterable[tuple[str, int]], expert_parallel: bool
) -> MeshLayout:
    """The layout of a model whose weights have these (logical axis, size) pairs, if the mesh divides them."""
    if mesh.axis_names != ("data", "tensor"):
        raise ValueError(
            f'A model is bound to a mesh with the axes ("data", "tensor"), not {mesh.axis_names}.'
        )
    dimensions = set(dimensions)
    if unknown := sorted({axis for axis, _ in dimensions} - RULES.keys()):
        raise ValueError(f"Unknown logical axis {unknown[0]!r}. Use None or one of {', '.join(RULES)}.")
    if expert_parallel and not any(axis == "experts" for axis, _ in dimensions):
        raise ValueError(
            "Expert parallelism needs a mixture of experts, and this model is dense. Turn it off."
        )
    rules = dict(EXPERT_PARALLEL_RULES if expert_parallel else RULES)
    # A head is never split, so what must divide is the number of heads and not the width of their weights.
    counts = {(axis, size) for axis, size in dimensions if axis not in ("heads", "kv_heads", "vocab")}
    counts |= {("heads", shape.num_heads), ("kv_heads", shape.num_kv_heads)}
    data, tensor = mesh.shape["data"], mesh.shape["tensor"]
    if misfit := _misfit(counts, rules, data, tensor):
        sizes = [
            str(size) for size in range(1, shape.num_heads + 1) if not _misfit(counts, rules, data, size)
        ]
        fix = f"tensor_parallel_size can be {', '.join(sizes)}."
        if expert_parallel:
            fix = (fix + " " if sizes else "") + "The product of the two must divide the number of experts."
        raise ValueError(
            f"With data_parallel_size={data}, tensor_parallel_size={tensor} cannot divide this model's "
            f"{misfit}. {fix}"
        )
    if shape.num_kv_heads < tensor:
        rules["kv_heads"] = ()
    if any(axis == "vocab" and size % tensor for axis, size in dimensions):
        rules["vocab"] = ()
    return MeshLayout(mesh, tuple(rules.items()))


def _misfit(counts: set[tuple[str, int]], rules: Rules, data: int, tensor: int) -> str | None:
    """Names an axis that a mesh of this size cannot divide."""
    for axis, count in sorted(counts):
        shards = math.prod({"data": data, "tensor": tensor}[name] for name in rules[axis])
        if count % shards and not (axis == "kv_heads" and shards % count == 0):
            return f"{axis} ({count})"
    return None
