"""Paged attention for NVIDIA GPUs, in Pallas Mosaic GPU.

K and V are separate buffers of [pages, kv_heads, page_size, width], so one head's page is one copy. The width
is `head_dim` padded to a multiple of 64. An int8 cache adds float32 scales, [pages, kv_heads, page_size / 16,
32]: those of 16 keys and then of their values, which is the least that TMA can place.

A step of decodes is two launches: attend and write, then merge. In any other step XLA writes, and then the
sequences with several new tokens and those with one are each attended and merged.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from pagejax.pallas_kernels.attention import plans
from pagejax.pallas_kernels.attention.backends import Buffers, StoredKV
from pagejax.pallas_kernels.attention.batch import PagedBatch, query_lens, token_slots
from pagejax.pallas_kernels.attention.limits import Limits
from pagejax.pallas_kernels.attention.mosaic import paired, solo
from pagejax.pallas_kernels.attention.mosaic.merge import merge_splits
from pagejax.pallas_kernels.attention.mosaic.tuning import Shape, TableEntry, Tiling, choose_tiling
from pagejax.pallas_kernels.attention.mosaic.work import SCALE_RUN, Work
from pagejax.pallas_kernels.attention.options import AttentionOptions
from pagejax.pallas_kernels.attention.quantize import dequantize, stored_form
from pagejax.pallas_kernels.gpu import current_card
from pagejax.pallas_kernels.mosaic.machine import ROWS, Machine, Ref

HEAD_AXIS = 1
LIMITS = Limits(
    floats=("bfloat16", "float16"),
    mixes_floats=False,
    min_page_size=SCALE_RUN,
    max_head_dim=256,
    max_group=ROWS,
)

_WIDTH_STEP = 64  # 128 bytes, the span of a swizzle


def pack(k: jax.Array, v: jax.Array, dtype: np.dtype) -> Buffers:
    if k.size // k.shape[-1] >= 2**31:
        raise ValueError(f"A cache of shape {k.shape} is too large to index with int32. Use fewer pages.")
    k, v, *scales = (x.swapaxes(1, 2) for x in stored_form(_pad_width(k), _pad_width(v), dtype))
    runs = [x.reshape(*x.shape[:2], -1, SCALE_RUN) for x in scales]
    return (k, v, jnp.concatenate(runs, axis=-1)) if runs else (k, v)


def unpack(cache: StoredKV) -> tuple[jax.Array, jax.Array]:
    k, v = (x[..., : cache.head_dim] for x in cache.buffers[:2])
    if cache.dtype == jnp.int8:
        k_scales, v_scales = (x.reshape(k.shape[:3]) for x in jnp.split(cache.buffers[2], 2, axis=-1))
        k, v = dequantize(k, k_scales), dequantize(v, v_scales)
    return k.swapaxes(1, 2), v.swapaxes(1, 2)


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    cache: StoredKV,
    batch: PagedBatch,
    options: AttentionOptions,
    table_entry: TableEntry | None = None,
) -> tuple[jax.Array, Buffers]:
    """`table_entry` stands in for the tuning table's, so that a sweep can time candidates."""
    if (options.sliding_window or 0) >= batch.page_table.shape[1] * cache.page_size:  # it hides nothing
        options = dataclasses.replace(options, sliding_window=None)
    q, new = _pad_width(q), stored_form(_pad_width(k), _pad_width(v), cache.dtype)
    shape = Shape(
        group=q.shape[1] // k.shape[1], key_dim=q.shape[2], value_dim=new[1].shape[2], cache_dtype=cache.dtype
    )
    step = _Step(Machine(current_card(), options.interpret), shape, q, cache, batch, options)
    rows, out = tuple(x.reshape(-1, x.shape[-1]) for x in cache.buffers), None
    if not options.decode_only and len(q) > 1:
        rows, new = _write(new, rows, cache, batch), ()
        tiling = choose_tiling("prefill", step.machine, shape, options.block_sizes, table_entry)
        tiles = plans.prefill_tiles(batch, len(q), 2, tiling.q_tokens, options)
        out, _ = step.attend("paged_prefill", tiles, tiling, rows, len(q))
    tiling = choose_tiling("decode", step.machine, shape, options.block_sizes, table_entry)
    tiles = plans.decode_tiles(batch, 1, options)
    out, rows = step.attend("paged_decode", tiles, tiling, rows, query_lens(batch).sum(), out, new)
    return out[..., : v.shape[2]], tuple(
        x.reshape(old.shape) for x, old in zip(rows, cache.buffers, strict=True)
    )


def _pad_width(x: jax.Array) -> jax.Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % _WIDTH_STEP)])


def _write(new: Buffers, buffers: Buffers, cache: StoredKV, batch: PagedBatch) -> Buffers:
    pages, offsets = token_slots(batch, len(new[0]), cache.num_pages, cache.page_size)
    heads = pages[:, None] * cache.num_kv_heads + jnp.arange(cache.num_kv_heads)
    rows = heads * cache.page_size + offsets[:, None]
    written = [buffer.at[rows].set(x, mode="drop") for buffer, x in zip(buffers[:2], new, strict=False)]
    if len(new) > 2:
        runs, columns = jnp.divmod(rows[..., None], SCALE_RUN)
        scales = jnp.stack(new[2:], axis=-1)
        written.append(buffers[2].at[runs, columns + jnp.arange(2) * SCALE_RUN].set(scales, mode="drop"))
    return tuple(written)


@dataclasses.dataclass(frozen=True)
class _Step:
    """What the launches of one call share."""

    machine: Machine
    shape: Shape
    q: jax.Array
    cache: StoredKV
    batch: PagedBatch
    options: AttentionOptions

    def attend(
        self,
        name: str,
        tiles: plans.Tile,
        tiling: Tiling,
        buffers: Buffers,
        first_padding: jax.Array | int,
        out: jax.Array | None = None,
        new: Buffers = (),
    ) -> tuple[jax.Array, Buffers]:
        """Sets the rows of the output that `tiles` cover, and zeroes those from `first_padding` on.

        The others are those of `out`, or unset. A decode can write `new` to the buffers on its way.
        """
        q, cache, (num_tokens, q_heads, _) = self.q, self.cache, self.q.shape
        longest = self.options.sliding_window or self.batch.page_table.shape[1] * cache.page_size
        most_splits = min(len(tiles.seq), num_tokens) * pl.cdiv(longest, plans.min_split_tokens(tiling))
        num_shares = min(max(tiling.programs * tiling.q_heads // q_heads, 1), most_splits)
        splits, partial_ids, merges = plans.split_keys(tiles, num_shares, tiling, (first_padding, num_tokens))
        is_live = splits.num_tokens > 0
        order = jnp.argsort(jnp.where(is_live, splits.kv_start - splits.kv_end, 0))
        plan = plans.stack_plan(*splits, partial_ids)[order], is_live.sum(dtype=jnp.int32)[None]

        q = q.reshape(-1, q.shape[2]) if tiling.is_decode else q
        q = jnp.pad(q, [(0, max(ROWS - len(q), 0))] + [(0, 0)] * (q.ndim - 1))
        partial_tokens = 2 * num_shares * tiling.q_tokens
        outputs = [
            jax.ShapeDtypeStruct((num_tokens, q_heads, self.shape.value_dim), q.dtype),
            jax.ShapeDtypeStruct((partial_tokens, q_heads, self.shape.value_dim), q.dtype),
            jax.ShapeDtypeStruct((partial_tokens, q_heads), jnp.float32),
        ]
        module: Any = paired if tiling.consumers == 2 else solo

        def kernel(
            plan: Ref, num_splits: Ref, table: Ref, q: Ref, read: Ref, *refs: Ref, **scratch: Ref
        ) -> None:
            *written, out, partials, log_sums = refs
            work = Work(
                machine=self.machine,
                tiling=tiling,
                options=self.options,
                page_size=cache.page_size,
                kv_heads=cache.num_kv_heads,
                plan=plan,
                num_splits=num_splits,
                table=table,
                q=q,
                new=read if new else (),
                cache=written or read,
                out=out,
                partials=partials,
                log_sums=log_sums,
            )
            module.kernel(work, **scratch)

        *written, out, partials, log_sums = self.machine.launch(
            kernel,
            name,
            {"program": tiling.programs},
            inputs=(*plan, self.batch.page_table, q, new or buffers),
            updated=[*(buffers if new else ()), *([] if out is None else [out])],
            outputs=outputs if out is None else outputs[1:],
            scratch=module.scratch(
                self.machine, tiling, self.shape, q.dtype, min(cache.page_size, tiling.kv_tokens)
            ),
            warpgroups=3 if module is paired else 1,
        )
        out = merge_splits(self.machine, f"{name}_merge", merges, partials, log_sums, out, tiling.q_tokens)
        return out, tuple(written) or buffers
