"""The layers that all families share. Activations are [tokens, features] and weights [out, in]."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from pagejax.models.config import DecoderConfig
from pagejax.models.sharding import Axes, MeshLayout
from pagejax.pallas_kernels.matmul.dense import dense_matmul
from pagejax.pallas_kernels.matmul.quantized.api import quantized_matmul
from pagejax.pallas_kernels.matmul.quantized.weight import QuantizedWeight, Weight

ACTIVATIONS: Mapping[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


def linear(
    x: jax.Array,
    weight: Weight,
    layout: MeshLayout,
    dtype: DTypeLike | None = None,
    axes: Axes = (None, None),
) -> jax.Array:
    """[tokens, in] times [out, in] of these logical axes gives [tokens, out], in `dtype` if there is one."""
    if isinstance(weight, QuantizedWeight) and layout.mesh is not None and layout.mesh.size > 1:
        return _per_shard(x, weight, layout, dtype, axes)
    token_shards, weight_shards = layout.num_shards("tokens"), layout.num_shards("heads")
    return dense_matmul(
        x, weight, layout.platform, token_shards=token_shards, weight_shards=weight_shards, dtype=dtype
    )


def _per_shard(
    x: jax.Array, weight: Weight, layout: MeshLayout, dtype: DTypeLike | None, axes: Axes
) -> jax.Array:
    """XLA cannot partition the kernels of a quantised product."""
    summed = layout.mesh_axes(axes[1]) if axes[1] else ()
    weight, specs = layout.split(weight, axes)

    def multiply(x: jax.Array, weight: Any) -> jax.Array:
        return jnp.asarray(
            lax.psum(quantized_matmul(x, weight, layout.platform, dtype=dtype, split_over=summed), summed)
        )

    in_specs, out_specs = (layout.spec("tokens", axes[1]), specs), layout.spec("tokens", axes[0])
    sharded = jax.shard_map(
        multiply, mesh=layout.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )
    return sharded(x, weight)


def param(shape: tuple[int, ...], axes: Axes | None = None, **marks: bool) -> nnx.Param[jax.Array]:
    """A placeholder: modules are built under `eval_shape`, and get their values from `with_params`.

    Mark it `quantizable` if only `linear` reads it, and `float32` if it stays so in a 16-bit model.
    """
    return nnx.Param(lax.full(shape, 0, jnp.float32), logical_axes=axes, **marks)


class Linear(nnx.Module):
    """Give it `layout` by keyword, since `nnx.LoRA` hands on no other argument."""

    lora: Callable[[jax.Array, jax.Array, MeshLayout], jax.Array] | None = (
        None  # (x, y) to y with its adapter
    )
    is_called = True  # False if its owner reads the weight instead, which would bypass an adapter

    def __init__(
        self, shape: tuple[int, int], axes: Axes, *, bias: bool = False, keep_float: bool = False
    ) -> None:
        self.weight = param(shape, axes, quantizable=not keep_float)
        self.bias = param(shape[:1], axes[:1]) if bias else None
        self.axes = axes

    def __call__(self, x: jax.Array, layout: MeshLayout) -> jax.Array:
        y = linear(x, self.weight[...], layout, axes=self.axes)
        y = layout.constrain(y if self.lora is None else self.lora(x, y, layout), "tokens", self.axes[0])
        return y if self.bias is None else y + self.bias[...]


class FusedLinear(Linear):
    """Several projections of one input as one product. Each shard holds its part of each, end to end."""

    def __init__(self, widths: tuple[int, ...], size_in: int, axis: str, *, bias: bool) -> None:
        super().__init__((sum(widths), size_in), (axis, None), bias=bias)
        self.widths, self.axis = widths, axis

    def parts(self, x: jax.Array, layout: MeshLayout) -> list[jax.Array]:
        return self.split(self(x, layout), layout)

    def split(self, y: jax.Array, layout: MeshLayout) -> list[jax.Array]:
        num_shards = layout.num_shards(self.axis)
        by_shard = y.reshape(len(y), num_shards, -1)
        parts = lax.split(by_shard, [width // num_shards for width in self.widths], axis=2)
        return [part.reshape(len(y), -1) for part in parts]


class Embedding(nnx.Module):
    def __init__(self, shape: tuple[int, int], axis: str | None) -> None:
        self.weight = param(shape, (axis, None))
        self.axis = axis

    def __call__(self, ids: jax.Array, layout: MeshLayout) -> jax.Array:
        if self.axis is None or layout.num_shards(self.axis) == 1:
            return _rows(self.weight[...], ids)
        table, specs = layout.split(self.weight[...], (self.axis, None))
        mesh_axes = layout.mesh_axes(self.axis)

        # Spelled out, because XLA is free to partition a lookup by gathering the whole table.
        def look_up_in_shard(table: Weight, ids: jax.Array) -> jax.Array:
            rows = ids - lax.axis_index(mesh_axes) * len(table)
            is_here = (rows >= 0) & (rows < len(table))
            found = jnp.where(is_here[:, None], _rows(table, rows), 0)
            return jnp.asarray(lax.psum(found, mesh_axes))

        return jax.shard_map(
            look_up_in_shard,
            mesh=layout.mesh,
            in_specs=(specs, layout.spec("tokens")),
            out_specs=layout.spec("tokens", None),
        )(table, ids)

    def project(self, x: jax.Array, layout: MeshLayout) -> jax.Array:
        """The float32 product with each row, as a head."""
        return linear(x, self.weight[...], layout, jnp.float32, (self.axis, None))


def _rows(table: Weight, ids: jax.Array) -> jax.Array:
    return (
        table.take(ids) if isinstance(table, QuantizedWeight) else jnp.take(table, ids, axis=0, mode="clip")
    )


class Norm(nnx.Module):
    """RMSNorm or LayerNorm over the last axis, computed in float32."""

    def __init__(self, size: int, config: DecoderConfig) -> None:
        self.weight = param((size,))
        self.bias = param((size,)) if config.layer_norm else None
        self.eps, self.offset = config.norm_eps, config.norm_offset

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        if self.bias is not None:
            y -= y.mean(axis=-1, keepdims=True)
        y *= lax.rsqrt(jnp.square(y).mean(axis=-1, keepdims=True) + self.eps)
        y *= self.weight[...].astype(jnp.float32) + self.offset
        return (y if self.bias is None else y + self.bias[...]).astype(x.dtype)


def normed(norm: Norm | None, x: jax.Array) -> jax.Array:
    return x if norm is None else norm(x)


class MLP(nnx.Module):
    def __init__(self, config: DecoderConfig, fuse: bool, width: int | None = None) -> None:
        self.width = width = width or config.mlp_width
        hidden, bias = config.hidden_size, config.mlp_bias
        self.is_fused = fuse and config.gated_mlp
        if self.is_fused:
            self.gate_up_proj = FusedLinear((width, width), hidden, "mlp", bias=bias)
        else:
            self.gate_proj = Linear((width, hidden), ("mlp", None), bias=bias) if config.gated_mlp else None
            self.up_proj = Linear((width, hidden), ("mlp", None), bias=bias)
        self.down_proj = Linear((hidden, width), (None, "mlp"), bias=bias)
        self.activation = config.activation

    def __call__(self, x: jax.Array, layout: MeshLayout) -> jax.Array:
        activate = ACTIVATIONS[self.activation]
        if self.is_fused:
            gate, up = self.gate_up_proj.parts(x, layout)
        elif self.gate_proj is None:
            return self.down_proj(activate(self.up_proj(x, layout=layout)), layout=layout)
        else:
            up, gate = self.up_proj(x, layout=layout), self.gate_proj(x, layout=layout)
        return self.down_proj(activate(gate) * up, layout=layout)


def soft_capped(x: jax.Array, cap: float | None) -> jax.Array:
    return x if cap is None else cap * jnp.tanh(x / cap)
