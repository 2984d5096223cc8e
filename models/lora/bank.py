"""Many adapters as a step reads them: each product has slots of one fixed shape, so none costs a compile."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding

from pagejax.models.causal_lm import CausalLM
from pagejax.models.lora.adapters import (
    ALL_LINEAR,
    Layers,
    adaptable_layers,
    check_fit,
    layer_shapes,
    targets,
)
from pagejax.models.sharding import MeshLayout
from pagejax.models.source import BoundModel
from pagejax.models.step_form import StepForm
from pagejax.pallas_kernels.matmul.low_rank import RANK_MULTIPLE, LowRankSlots, add_low_rank

Bank = list[LowRankSlots]
"""For each product of the step. One adapter on its way there has the same form, without the first axis."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _TokensAdapters:
    """A `Linear.lora`."""

    adapters: LowRankSlots
    slots: jax.Array

    def __call__(self, x: jax.Array, y: jax.Array, layout: MeshLayout) -> jax.Array:
        shards = {"token_shards": layout.num_shards("tokens"), "weight_shards": layout.num_shards("heads")}
        return add_low_rank(x, y, self.adapters, self.slots, layout.platform, **shards)


class BankForm:
    """Each data-parallel rank has `num_slots` of its own, sharded as the weights are."""

    def __init__(
        self,
        model: BoundModel,
        form: StepForm,
        dtype: np.dtype,
        num_slots: int,
        max_rank: int,
        target_modules: Sequence[str] | None = None,
    ) -> None:
        self.module = model.module(model.abstract_params)
        self._shapes, self._max_rank = layer_shapes(self.module), max_rank
        self._targets = set(targets(list(self._shapes), target_modules or ALL_LINEAR))
        layout, rank = self.module.layout, -(-max_rank // RANK_MULTIPLE) * RANK_MULTIPLE

        def array(shape: tuple[int, ...], last_axis: str | None, dtype: Any = dtype) -> jax.ShapeDtypeStruct:
            assert layout.mesh is not None
            sharding = NamedSharding(
                layout.mesh, layout.spec("tokens", *[None] * (len(shape) - 1), last_axis)
            )
            return jax.ShapeDtypeStruct(
                (layout.num_shards("tokens") * num_slots, *shape), dtype, sharding=sharding
            )

        self._parts: dict[str, list[str]] = {}  # the model's layers that each product joins
        self.abstract: Bank = []
        for name, layer in adaptable_layers(form.module(form.abstract)).items():
            parts = [part.removesuffix(".weight") for part in form.parts(f"{name}.weight")]
            if self._targets.intersection(parts):
                self._parts[name] = parts
                a = array((len(parts), rank, self._shapes[parts[0]][1]), layer.axes[1])
                bs = tuple(array((rank, self._shapes[part][0]), layer.axes[0]) for part in parts)
                self.abstract.append(LowRankSlots(a, bs, array((len(parts),), None, np.int32)))

    @property
    def shard_bytes(self) -> int:
        leaves = jax.tree.leaves(self.abstract)
        return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)

    def pack(self, layers: Layers) -> Bank:
        """One slot's contents on the host, from NumPy factors."""
        check_fit(layers, self._shapes)
        name, largest = max(layers.items(), key=lambda item: item[1].rank)
        if largest.rank > self._max_rank:
            raise ValueError(
                f"The adapter has the rank {largest.rank} in {name}, but max_lora_rank is {self._max_rank}."
            )
        if outside := layers.keys() - self._targets:
            raise ValueError(f"The adapter changes {min(outside)}, which lora_target_modules leaves out.")
        packed = []
        for parts, abstract in zip(self._parts.values(), self.abstract, strict=True):
            packed.append(slot := jax.tree.map(lambda leaf: np.zeros(leaf.shape[1:], leaf.dtype), abstract))
            for index, part in enumerate(parts):
                if own := layers.get(part):
                    a, b, slot.ranks[index] = slot.a[index, : own.rank], slot.bs[index][: own.rank], own.rank
                    with np.errstate(over="ignore"):
                        a[:], b[:] = own.a.T, own.b * own.scale
                    if not (np.isfinite(a).all() and np.isfinite(b).all()):
                        raise ValueError(f"In {a.dtype}, the adapter holds NaN or infinity in {part}.")
        return packed

    def attach(self, module: CausalLM, bank: Bank, slots: jax.Array) -> None:
        """Gives each token of the step's module the adapter in its slot."""
        layers = adaptable_layers(module)
        for name, adapters in zip(self._parts, bank, strict=True):
            layers[name].lora = nnx.data(_TokensAdapters(adapters, slots))
