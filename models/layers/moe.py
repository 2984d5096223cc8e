"""A mixture of experts that drops no token."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from pagejax.models.config import DecoderConfig, Experts
from pagejax.models.layers.dense import ACTIVATIONS, Linear, linear, param
from pagejax.models.sharding import MeshLayout
from pagejax.pallas_kernels.matmul.grouped import grouped_matmul

_UP_AXES, _DOWN_AXES = ("experts", None, "expert_mlp"), ("experts", "expert_mlp", None)


class ExpertWeights(nnx.Module):
    """All experts' matrices, each [experts, in, out]."""

    def __init__(self, hidden_size: int, experts: Experts, fuse: bool) -> None:
        self.is_fused = fuse
        if fuse:
            self.gate_up_proj = param((experts.count, hidden_size, 2 * experts.width), _UP_AXES)
        else:
            self.gate_proj = param((experts.count, hidden_size, experts.width), _UP_AXES)
            self.up_proj = param((experts.count, hidden_size, experts.width), _UP_AXES)
        self.down_proj = param((experts.count, experts.width, hidden_size), _DOWN_AXES)

    @property
    def gate_and_up(self) -> list[jax.Array]:
        return [self.gate_up_proj[...]] if self.is_fused else [self.gate_proj[...], self.up_proj[...]]


class MixtureOfExperts(nnx.Module):
    def __init__(self, config: DecoderConfig, experts: Experts, fuse: bool) -> None:
        self.router = Linear((experts.count, config.hidden_size), (None, None))
        self.experts = ExpertWeights(config.hidden_size, experts, fuse)
        self.per_token, self.normalize = experts.per_token, experts.normalize
        self.activation = config.activation

    def __call__(self, x: jax.Array, layout: MeshLayout, is_live: jax.Array | None = None) -> jax.Array:
        """A token that is not live chooses no expert: at batch 1, padding would double what a step reads."""
        is_live = jnp.ones(len(x), bool) if is_live is None else is_live
        weights = self.experts.gate_and_up, self.experts.down_proj[...]
        if layout.mesh is None:
            return self._mix(x, *self._route(x, is_live, self.router.weight[...], layout), *weights, layout)
        expert_axes = layout.mesh_axes("experts")

        def on_shard(
            x: jax.Array, is_live: jax.Array, router: jax.Array, gate_and_up: list[jax.Array], down: jax.Array
        ) -> jax.Array:
            chosen, shares = self._route(x, is_live, router, layout)
            if expert_axes:  # each device shows every rank's tokens to its own experts
                x, chosen, shares = lax.all_gather((x, chosen, shares), "data", tiled=True)
                chosen -= lax.axis_index(expert_axes) * len(down)
            y = self._mix(x, chosen, shares, gate_and_up, down, layout)
            if expert_axes:
                y = lax.psum_scatter(y, "data", tiled=True)
            return jnp.asarray(lax.psum(y, "tensor"))

        tokens, up, down = layout.spec("tokens", None), layout.spec(*_UP_AXES), layout.spec(*_DOWN_AXES)
        in_specs = (tokens, layout.spec("tokens"), layout.spec(None, None), up, down)
        sharded = jax.shard_map(
            on_shard, mesh=layout.mesh, in_specs=in_specs, out_specs=tokens, check_vma=False
        )
        return sharded(x, is_live, self.router.weight[...], *weights)

    def _route(
        self, x: jax.Array, is_live: jax.Array, router: jax.Array, layout: MeshLayout
    ) -> tuple[jax.Array, jax.Array]:
        """Each token's experts and their shares of its output, both [tokens, per_token]."""
        shares, chosen = lax.top_k(jax.nn.softmax(linear(x, router, layout, jnp.float32)), self.per_token)
        chosen = jnp.where(is_live[:, None], chosen, -1)
        return chosen, shares / shares.sum(axis=-1, keepdims=True) if self.normalize else shares

    def _mix(
        self,
        x: jax.Array,
        chosen: jax.Array,
        shares: jax.Array,
        gate_and_up: list[jax.Array],
        down: jax.Array,
        layout: MeshLayout,
    ) -> jax.Array:
        """What these experts add to each token. A choice outside their range is another device's work."""
        is_here = (chosen >= 0) & (chosen < len(down))
        groups = jnp.where(is_here, chosen, len(down)).ravel()
        order = jnp.argsort(groups)
        sizes = (groups == jnp.arange(len(down))[:, None]).sum(axis=1, dtype=jnp.int32)

        def multiply(rows: jax.Array, weights: jax.Array) -> jax.Array:
            return grouped_matmul(rows, weights, sizes, layout.platform)

        rows = x[order // self.per_token]
        products = [multiply(rows, weights) for weights in gate_and_up]
        gate, up = products if len(products) == 2 else jnp.split(products[0], 2, axis=1)
        rows = multiply(ACTIVATIONS[self.activation](gate) * up, down)
        place = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
        outputs = jnp.where(is_here[..., None], rows[place.reshape(chosen.shape)], 0)
        return (outputs * shares[..., None]).sum(axis=1).astype(x.dtype)
