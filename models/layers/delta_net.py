"""The gated delta net: a mixer that keeps a matrix for each head, and the inputs of a short convolution."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from pagejax.models.config import DecoderConfig, LayerConfig
from pagejax.models.context import Attend, Pools, Site
from pagejax.models.layer_cache import RecurrentState, StateArray
from pagejax.models.layers.attention import Mixer
from pagejax.models.layers.dense import ACTIVATIONS, FusedLinear, Linear, Norm, param
from pagejax.models.layers.rope import Rotation
from pagejax.models.sharding import MeshLayout
from pagejax.pallas_kernels.recurrent.batch import RecurrentBatch
from pagejax.pallas_kernels.recurrent.convolution import causal_convolution
from pagejax.pallas_kernels.recurrent.delta_rule import gated_delta_rule
from pagejax.pallas_kernels.recurrent.formulas import Part


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaHeads:
    """A `LayerConfig.mixer`. Neighbouring value heads share a key head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    @property
    def widths(self) -> dict[str, int]:
        """Of the projections that are convolved."""
        keys = self.key_heads * self.key_dim
        return {"q": keys, "k": keys, "v": self.value_heads * self.value_dim}

    def __call__(self, config: DecoderConfig, options: LayerConfig, fuse: bool) -> "DeltaNet":
        return DeltaNet(config, self, fuse)


class Filter(nnx.Module):
    def __init__(self, channels: int, taps: int) -> None:
        self.weight = param((channels, 1, taps), ("heads", None, None))


class DeltaNet(Mixer):
    """Z gates the output. B says how strongly a token writes to the state, and A how much of it fades."""

    def __init__(self, config: DecoderConfig, heads: DeltaHeads, fuse: bool) -> None:
        hidden, count = config.hidden_size, heads.value_heads
        widths = {**heads.widths, "z": heads.widths["v"]}
        self.is_fused = fuse
        if fuse:
            self.qkvz_proj = FusedLinear(tuple(widths.values()), hidden, "heads", bias=False)
            self.ba_proj = FusedLinear((count, count), hidden, "heads", bias=False)
        else:
            for name, width in widths.items():
                setattr(self, f"{name}_proj", Linear((width, hidden), ("heads", None)))
            # Tiny, and an error in them compounds over the tokens.
            self.b_proj = Linear((count, hidden), ("heads", None), keep_float=True)
            self.a_proj = Linear((count, hidden), ("heads", None), keep_float=True)
        self.q_conv, self.k_conv, self.v_conv = (Filter(width, heads.taps) for width in heads.widths.values())
        self.A_log = param((count,), ("heads",), float32=True)
        self.dt_bias = param((count,), ("heads",), float32=True)
        self.norm = Norm(heads.value_dim, dataclasses.replace(config, norm_offset=0.0))
        self.o_proj = Linear((hidden, widths["v"]), (None, "heads"))
        self.recurrence = DeltaRecurrence(config.activation)

        channels = sum(heads.widths.values())
        inputs = (heads.taps - 1, heads.key_heads, channels // heads.key_heads)
        self.cache = RecurrentState(
            arrays=(
                StateArray(inputs, jnp.float32, (None, "heads")),
                StateArray((count, heads.value_dim, heads.key_dim), jnp.float32, ("heads",)),
            )
        )
        self.width = channels * 2 + sum(widths.values())  # the convolution's output is float32

    def prepare(self, x: jax.Array, rotation: Rotation | None, layout: MeshLayout) -> Any:
        if self.is_fused:  # Q, K and V stay where they are, since a kernel's operand cannot be a slice
            qkv, (b, a) = [self.qkvz_proj(x, layout=layout)], self.ba_proj.parts(x, layout)
            z = self.qkvz_proj.split(qkv[0], layout)[-1]
        else:
            *qkv, z, b, a = (getattr(self, f"{name}_proj")(x, layout=layout) for name in "qkvzba")
        rate = jnp.exp(self.A_log[...].astype(jnp.float32))
        log_decay = -rate * jax.nn.softplus(a.astype(jnp.float32) + self.dt_bias[...])
        return (log_decay, jax.nn.sigmoid(b.astype(jnp.float32)), *qkv), z

    def mix(self, context: Attend, index: int, prepared: Any) -> Any:
        inputs, z = prepared
        filters = [each.weight[...] for each in (self.q_conv, self.k_conv, self.v_conv)]
        by_head = ("tokens", "heads")
        in_axes = [("heads",)] * len(filters) + [by_head] * len(inputs)
        return context.recur(index, self.recurrence, *filters, *inputs, in_axes=in_axes, out_axes=by_head), z

    def finish(self, mixed: Any, layout: MeshLayout) -> jax.Array:
        read, z = mixed
        gated = self.norm(read).reshape(z.shape) * jax.nn.silu(z.astype(jnp.float32))
        return self.o_proj(layout.constrain(gated.astype(z.dtype), "tokens", "heads"), layout=layout)


@dataclasses.dataclass(frozen=True)
class DeltaRecurrence:
    """All that sees other tokens, for the heads of one shard."""

    activation: str
    restarts = True  # follows `batch.offsets`

    def __call__(
        self, pools: Pools, batch: RecurrentBatch, site: Site, *inputs: jax.Array
    ) -> tuple[jax.Array, Pools]:
        """`inputs` are the three filters, the log of the decay, beta, and Q, K and V in any pieces."""
        (kept, states), (log_decay, beta, *qkv) = pools, inputs[3:]
        options: dict[str, Any] = site._asdict()
        weight, parts = jnp.concatenate(inputs[:3])[:, 0].T, self.parts(kept.shape[2], *states.shape[1:])
        (q, k, v), kept = causal_convolution(jnp.concatenate(qkv, 1), weight, kept, batch, parts, **options)
        read, states = gated_delta_rule(q, k, v, log_decay, beta, states, batch, **options)
        is_live = jnp.arange(len(read)) < batch.query_lens().sum()
        return jnp.where(is_live[:, None, None], read, 0), (kept, states)

    def parts(self, key_heads: int, value_heads: int, value_dim: int, key_dim: int) -> list[Part]:
        activate = ACTIVATIONS[self.activation]
        return [
            Part(key_heads, key_dim, activate, length=key_dim**-0.5),
            Part(key_heads, key_dim, activate, length=1.0),
            Part(value_heads, value_dim, activate),
        ]
