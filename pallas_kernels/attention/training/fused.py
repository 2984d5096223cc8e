"""The accelerators' own attention with a backward pass: cuDNN's, and JAX's splash kernel for a TPU.

Both take Q [batch, length, heads, head_dim] with each row's padding at its end.
"""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import PartitionSpec

from pagejax.pallas_kernels.attention.training.blockwise import Scoring

_SPLASH_BLOCK = 512
_WIDEST_CUDNN_HEAD, _WIDEST_SPLASH_HEAD = 128, 256


def cudnn_serves(q: jax.Array, k: jax.Array, v: jax.Array, scoring: Scoring) -> bool:
    """It has no sinks or packed rows either."""
    width = q.shape[-1]
    return (
        q.dtype == k.dtype == v.dtype
        and q.dtype in (jnp.bfloat16, jnp.float16)
        and width == v.shape[-1] <= _WIDEST_CUDNN_HEAD
        and width % 8 == 0
        and scoring.soft_cap is None
        and float(getattr(jax.local_devices()[0], "compute_capability", 0)) >= 8
    )


def cudnn(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    scoring: Scoring,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> jax.Array:
    length = q.shape[1]
    window = None if scoring.window is None or scoring.window >= length else (scoring.window - 1, 0)
    # JAX refuses the gradient at an odd length.
    q, k, v = (jnp.pad(x, ((0, 0), (0, length % 2), (0, 0), (0, 0))) for x in (q, k, v))
    out = jax.nn.dot_product_attention(
        q,
        k,
        v,
        scale=scoring.scale,
        is_causal=True,
        local_window_size=window,
        implementation=implementation,
    )
    return out[:, :length]


def splash_serves(q: jax.Array, v: jax.Array) -> bool:
    """XLA cannot partition it, so each device takes whole rows. float32 would not get full precision."""
    mesh = jax.typeof(q).sharding.mesh
    is_divisible = jax.device_count() == 1 if mesh.empty else len(q) % mesh.size == 0 and not mesh.manual_axes
    return is_divisible and q.dtype == jnp.bfloat16 and q.shape[-1] == v.shape[-1] <= _WIDEST_SPLASH_HEAD


def splash_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    sequences: jax.Array,
    sinks: jax.Array | None,
    scoring: Scoring,
    interpret: bool = False,
) -> jax.Array:
    length, heads = q.shape[1:3]
    padding = -length % _SPLASH_BLOCK
    square = (length + padding,) * 2
    window = scoring.window
    mask = splash.CausalMask(square) if window is None else splash.LocalMask(square, (window - 1, 0), 0)
    names = "q kv kv_compute q_dkv kv_dkv kv_dkv_compute q_dq kv_dq".split()  # noqa: SIM905
    sizes = splash.BlockSizes(**{f"block_{name}": _SPLASH_BLOCK for name in names})  # type: ignore[arg-type]

    def of_rows(
        q: jax.Array, k: jax.Array, v: jax.Array, sequences: jax.Array, sinks: jax.Array | None
    ) -> jax.Array:
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([mask] * heads),
            block_sizes=sizes,
            attn_logits_soft_cap=scoring.soft_cap,
            interpret=interpret,
        )
        qkv = (jnp.pad(x, ((0, 0), (0, padding), (0, 0), (0, 0))).swapaxes(1, 2) for x in (q, k, v))
        ids = jnp.pad(sequences, ((0, 0), (0, padding)), constant_values=-1)
        each_row: Any = jax.vmap(
            lambda q, k, v, ids: kernel(q, k, v, splash.SegmentIds(ids, ids), sinks=sinks)
        )
        out = each_row(*qkv, ids)
        return jnp.swapaxes(out, 1, 2)[:, :length]

    inputs = (q.astype(jnp.float32) * scoring.scale).astype(q.dtype), k, v, sequences, sinks
    if (mesh := jax.typeof(q).sharding.mesh).empty:
        return of_rows(*inputs)
    rows = PartitionSpec(mesh.axis_names)
    in_specs = (rows, rows, rows, rows, PartitionSpec())
    return jax.shard_map(of_rows, mesh=mesh, in_specs=in_specs, out_specs=rows, check_vma=False)(*inputs)
