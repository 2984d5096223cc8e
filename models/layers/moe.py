"""A mixture of experts that drops no token."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from pagejax.models.config import DecoderConfig, Experts
from pagejax.models.layers.dense import ACTIVATIONS, MLP, Embedding, linear, param
from pagejax.models.layers.routers import Router
from pagejax.models.sharding import MeshLayout
from pagejax.pallas_kernels.matmul.grouped import grouped_matmul

_UP_AXES, _DOWN_AXES = ("experts", None, "expert_mlp"), ("experts", "expert_mlp", None)

Multiply = Callable[[jax.Array, jax.Array], jax.Array]  # each row by its own expert's matrix


class Routing(NamedTuple):
    """What a step says of one layer's choice."""

    is_live: jax.Array | None = None  # padding takes no expert: at batch 1 it would double what a step reads
    given: jax.Array | None = None  # [tokens, per_token], to replay


Routed = tuple[jax.Array, jax.Array]  # [tokens, hidden], and the experts that were chosen


class ExpertWeights(nnx.Module):
    """All experts' matrices, each [experts, in, out]."""

    def __init__(self, config: DecoderConfig, experts: Experts, fuse: bool) -> None:
        hidden, self.activation, self.is_fused = config.hidden_size, config.activation, fuse
        if fuse:
            self.gate_up_proj = param((experts.count, hidden, 2 * experts.width), _UP_AXES)
        else:
            self.gate_proj = param((experts.count, hidden, experts.width), _UP_AXES)
            self.up_proj = param((experts.count, hidden, experts.width), _UP_AXES)
        self.down_proj = param((experts.count, experts.width, hidden), _DOWN_AXES)

    def __call__(
        self, rows: jax.Array, experts: jax.Array, multiply: Multiply, layout: MeshLayout
    ) -> jax.Array:
        """This shard's part of [rows, hidden]. `experts` names each row's."""
        gate, up = self.gate_and_up(rows, multiply)
        return multiply(ACTIVATIONS[self.activation](gate) * up, self.down_proj.get_value())

    def gate_and_up(self, rows: jax.Array, multiply: Multiply) -> list[jax.Array]:
        if self.is_fused:
            return jnp.split(multiply(rows, self.gate_up_proj.get_value()), 2, axis=1)
        return [multiply(rows, each.get_value()) for each in (self.gate_proj, self.up_proj)]


class MixtureOfExperts(nnx.Module):
    def __init__(self, config: DecoderConfig, experts: Experts, fuse: bool) -> None:
        self.router: Router = (experts.router or Router)(config, experts)
        self.experts: ExpertWeights = (experts.weights or ExpertWeights)(config, experts, fuse)
        self.shared_experts = MLP(config, fuse, experts.shared_width) if experts.shared_width else None
        self.shared_gate = Embedding((1, config.hidden_size), None) if experts.shared_gate else None
        self.count = experts.count
        self.width = max(experts.per_token * max(experts.width, config.hidden_size), experts.shared_width)

    def __call__(
        self,
        x: jax.Array,  # [tokens, hidden]
        layout: MeshLayout,
        routing: Routing,
        routed_by: jax.Array | None = None,  # what the router sees, if not `x`
    ) -> Routed:
        y, chosen = self._routed(x, routed_by, routing, layout)
        if self.shared_experts is None:
            return y, chosen
        shared = self.shared_experts(x, layout)
        if self.shared_gate is not None:
            shared *= jax.nn.sigmoid(linear(x, self.shared_gate.weight[...], layout))
        return y + shared, chosen

    def _routed(
        self, x: jax.Array, routed_by: jax.Array | None, routing: Routing, layout: MeshLayout
    ) -> Routed:
        expert_axes, count = layout.mesh_axes("experts"), self.count // layout.num_shards("experts")

        def on_shard(
            x: jax.Array,
            routed_by: jax.Array | None,
            routing: Routing,
            router: Router,
            experts: ExpertWeights,
        ) -> Routed:
            own, shares = router(x if routed_by is None else routed_by, layout, routing.given)
            chosen = own if routing.is_live is None else jnp.where(routing.is_live[:, None], own, -1)
            if expert_axes:  # each device shows every rank's tokens to its own experts
                x, chosen, shares = lax.all_gather((x, chosen, shares), "data", tiled=True)
                chosen -= lax.axis_index(expert_axes) * count
            y = _mix(x, chosen, shares, experts, count, layout)
            if expert_axes:
                y = lax.psum_scatter(y, "data", tiled=True)
            return y if layout.mesh is None else jnp.asarray(lax.psum(y, "tensor")), own

        if layout.mesh is None:
            return on_shard(x, routed_by, routing, self.router, self.experts)
        (experts, specs), tokens = _split(self.experts, layout), layout.spec("tokens")
        in_specs = (tokens, tokens, tokens, layout.spec(), specs)
        return jax.shard_map(
            on_shard, mesh=layout.mesh, in_specs=in_specs, out_specs=tokens, check_vma=False
        )(x, routed_by, routing, self.router, experts)


def _split(experts: ExpertWeights, layout: MeshLayout) -> list[ExpertWeights]:
    """The two trees that `layout.split` makes of the weights."""
    weights, structure = jax.tree.flatten(experts, is_leaf=lambda node: isinstance(node, nnx.Variable))
    pairs = [layout.split(each.get_value(), each.get_metadata()["logical_axes"]) for each in weights]
    return [
        jax.tree.unflatten(structure, [each.replace(v) for each, v in zip(weights, values, strict=True)])
        for values in zip(*pairs, strict=True)
    ]


def _mix(
    x: jax.Array, chosen: jax.Array, shares: jax.Array, experts: ExpertWeights, count: int, layout: MeshLayout
) -> jax.Array:
    """What these `count` experts add to each token. A choice outside their range is another device's work."""
    is_here = (chosen >= 0) & (chosen < count)
    groups = jnp.where(is_here, chosen, count).ravel()
    order = jnp.argsort(groups)
    sizes = (groups == jnp.arange(count)[:, None]).sum(axis=1, dtype=jnp.int32)

    def multiply(rows: jax.Array, weights: jax.Array) -> jax.Array:
        return grouped_matmul(
            rows, weights, sizes, layout.platform, split_over=layout.mesh_axes("expert_mlp")
        )

    rows = experts(x[order // chosen.shape[1]], jnp.minimum(groups[order], count - 1), multiply, layout)
    place = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
    outputs = jnp.where(is_here[..., None], rows[place.reshape(chosen.shape)], 0)
    return (outputs * shares[..., None]).sum(axis=1).astype(x.dtype)
