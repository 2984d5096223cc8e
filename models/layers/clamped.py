"""The experts of gpt-oss: each product has a bias, and the gated unit is clamped."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from pagejax.models.config import DecoderConfig, Experts
from pagejax.models.layers.dense import param
from pagejax.models.layers.moe import ExpertWeights, Multiply
from pagejax.models.sharding import MeshLayout


@dataclasses.dataclass(frozen=True, kw_only=True)
class Clamps:
    slope: float  # of the gate's sigmoid
    limit: float

    def __call__(self, config: DecoderConfig, experts: Experts, fuse: bool) -> "ClampedExperts":
        return ClampedExperts(config, experts, fuse, self)


class ClampedExperts(ExpertWeights):
    def __init__(self, config: DecoderConfig, experts: Experts, fuse: bool, clamps: Clamps) -> None:
        super().__init__(config, experts, fuse)
        self.gate_bias = param((experts.count, experts.width), ("experts", "expert_mlp"))
        self.up_bias = param((experts.count, experts.width), ("experts", "expert_mlp"))
        self.down_bias = param((experts.count, config.hidden_size), ("experts", None))
        self.clamps = clamps

    def __call__(
        self, rows: jax.Array, experts: jax.Array, multiply: Multiply, layout: MeshLayout
    ) -> jax.Array:
        slope, limit = self.clamps.slope, self.clamps.limit
        gate, up = self.gate_and_up(rows, multiply)
        gate = jnp.minimum(gate + self.gate_bias[experts], limit)
        up = jnp.clip(up + self.up_bias[experts], -limit, limit)
        y = multiply((up + 1) * gate * jax.nn.sigmoid(slope * gate), self.down_proj.get_value())
        bias = self.down_bias[experts]
        if shards := layout.mesh_axes("expert_mlp"):  # their parts are summed, so only one may add it
            bias = jnp.where(lax.axis_index(shards) == 0, bias, 0)
        return jnp.add(y, bias)
