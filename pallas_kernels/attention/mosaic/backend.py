"""Paged attention for NVIDIA GPUs, in Pallas Mosaic GPU.

K and V are separate buffers of [pages, kv_heads, page_size, width], so one head's page is one copy. The width
is `head_dim` padded to a multiple of 64. A latent has K alone. An 8-bit cache adds float32 scales, [pages,
kv_heads, page_size / 16, 32]: those of 16 keys and then of their values, the least that TMA can place.

A step of decodes is two launches: attend and write, then merge. In any other step XLA writes, and then the
sequences with several new tokens and those with one are each attended and merged.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from pagejax.pallas_kernels.attention import plans
from pagejax.pallas_kernels.attention.backends import Buffers, StoredKV
from pagejax.pallas_kernels.attention.batch import PagedBatch, query_lens, token_slots
from pagejax.pallas_kernels.attention.limits import Limits
from pagejax.pallas_kernels.attention.mosaic import paired, solo, wide
from pagejax.pallas_kernels.attention.mosaic.merge import merge_splits
from pagejax.pallas_kernels.attention.mosaic.tuning import (
    MAX_NARROW_DIM,
    Shape,
    TableEntry,
    Tiling,
    choose_tiling,
)
from pagejax.pallas_kernels.attention.mosaic.work import SCALE_RUN, Work
from pagejax.pallas_kernels.attention.options import AttentionOptions
from pagejax.pallas_kernels.attention.quantize import from_stored_form, has_scales, stored_form
from pagejax.pallas_kernels.gpu import current_card
from pagejax.pallas_kernels.mosaic.machine import ROWS, Machine, Ref

_WIDTH_STEP = 64  # 128 bytes, the span of a swizzle
_MAX_VALUE_DIM = 2 * MAX_NARROW_DIM

HEAD_AXIS = 1
LIMITS = Limits(
    floats=("bfloat16", "float16"),
    mixes_floats=False,
    min_page_size=SCALE_RUN,
    max_head_dim=_MAX_VALUE_DIM,
    max_latent_dim=576,
    wide_shared_bytes=227 << 10,
)


def pack(k: jax.Array, v: jax.Array | None, dtype: np.dtype) -> Buffers:
    if k.size // k.shape[-1] >= 2**31:
        raise ValueError(f"A cache of shape {k.shape} is too large to index with int32. Use fewer pages.")
    stored = tuple(x.swapaxes(1, 2) for x in _stored_form(k, v, dtype))
    if not has_scales(dtype):
        return stored
    runs = [x.reshape(*x.shape[:2], -1, SCALE_RUN) for x in stored[-2:]]
    return *stored[:-2], jnp.concatenate(runs, axis=-1)


def unpack(cache: StoredKV) -> tuple[jax.Array, jax.Array]:
    stored = [x[..., : cache.head_dim] for x in cache.buffers[: 1 if cache.value_dim else 2]]
    if has_scales(cache.dtype):
        stored += [x.reshape(stored[0].shape[:3]) for x in jnp.split(cache.buffers[-1], 2, -1)[: len(stored)]]
    return from_stored_form(tuple(x.swapaxes(1, 2) for x in stored), cache.dtype, cache.value_dim)


def attend(
    q: jax.Array,
    k: jax.Array | None,
    v: jax.Array | None,
    cache: StoredKV,
    batch: PagedBatch,
    options: AttentionOptions,
    table_entry: TableEntry | None = None,
    *,
    sinks: jax.Array | None = None,
) -> tuple[jax.Array, Buffers]:
    """`table_entry` stands in for the tuning table's, so that a sweep can time candidates."""
    if (options.sliding_window or 0) >= batch.page_table.shape[1] * cache.page_size:  # it hides nothing
        options = dataclasses.replace(options, sliding_window=None)
    key_dim = cache.buffers[0].shape[-1]
    shape = Shape(
        group=q.shape[1] // cache.num_kv_heads,
        key_dim=key_dim,
        value_dim=_round_up(cache.value_dim, 2 * _WIDTH_STEP) if cache.value_dim else key_dim,
        cache_dtype=cache.dtype,
        is_latent=cache.value_dim is not None,
    )
    machine = Machine(current_card(), options.interpret)
    step = _Step(machine, shape, _padded(q, key_dim), sinks, cache, batch, options)
    choose = functools.partial(
        choose_tiling, machine=machine, shape=shape, sizes=options.block_sizes, entry=table_entry
    )
    rows, out = tuple(x.reshape(-1, x.shape[-1]) for x in cache.buffers), None
    new = () if k is None else _stored_form(k, v, cache.dtype)
    has_prefills = not options.decode_only and len(q) > 1
    # A kernel can write a token that only one of its items reads.
    if new and (has_prefills or shape.is_wide or shape.group > ROWS):
        rows, new = _write(new, rows, cache, batch), ()
    if has_prefills:
        tiling = choose("prefill")
        tiles = plans.prefill_tiles(batch, len(q), 2, tiling.q_tokens, options)
        out, _ = step.attend("paged_prefill", tiles, tiling, rows, len(q))
    tiles = plans.decode_tiles(batch, 1, options)
    out, rows = step.attend("paged_decode", tiles, choose("decode"), rows, query_lens(batch).sum(), out, new)
    return out[..., : cache.value_dim or cache.head_dim], tuple(
        x.reshape(old.shape) for x, old in zip(rows, cache.buffers, strict=True)
    )


def _stored_form(k: jax.Array, v: jax.Array | None, dtype: np.dtype) -> Buffers:
    """K and any V, padded. After them the scales of both, which a latent's K and V have in common."""
    # Each warpgroup of `wide.py` takes half of V's columns. Those past the last whole pair are K's alone.
    width = _round_up(k.shape[-1], _WIDTH_STEP)
    if (v is None or width > MAX_NARROW_DIM) and width < _MAX_VALUE_DIM:
        width = _round_up(width, 2 * _WIDTH_STEP)
    stored = stored_form(_padded(k, width), None if v is None else _padded(v, width), dtype)
    return stored + stored[1:] if v is None else stored


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _padded(x: jax.Array, width: int) -> jax.Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])])


def _write(new: Buffers, buffers: Buffers, cache: StoredKV, batch: PagedBatch) -> Buffers:
    pages, offsets = token_slots(batch, len(new[0]), cache.num_pages, cache.page_size)
    heads = pages[:, None] * cache.num_kv_heads + jnp.arange(cache.num_kv_heads)
    rows, count = heads * cache.page_size + offsets[:, None], 1 if cache.value_dim else 2
    written = [buffer.at[rows].set(x, mode="drop") for buffer, x in zip(buffers[:count], new, strict=False)]
    if has_scales(cache.dtype):
        runs, columns = jnp.divmod(rows[..., None], SCALE_RUN)
        scales = jnp.stack(new[count:], axis=-1)
        written.append(buffers[-1].at[runs, columns + jnp.arange(2) * SCALE_RUN].set(scales, mode="drop"))
    return tuple(written)


@dataclasses.dataclass(frozen=True)
class _Step:
    """What the launches of one call share."""

    machine: Machine
    shape: Shape
    q: jax.Array
    sinks: jax.Array | None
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
        module: Any = wide if self.shape.is_wide else paired if tiling.consumers == 2 else solo

        def kernel(
            plan: Ref, num_splits: Ref, table: Ref, q: Ref, sinks: Ref, read: Ref, *refs: Ref, **scratch: Ref
        ) -> None:
            *written, out, partials, log_sums = refs
            work = Work(
                machine=self.machine,
                shape=self.shape,
                tiling=tiling,
                options=self.options,
                page_size=cache.page_size,
                kv_heads=cache.num_kv_heads,
                plan=plan,
                num_splits=num_splits,
                table=table,
                q=q,
                sinks=sinks,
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
            inputs=(*plan, self.batch.page_table, q, self.sinks, new or buffers),
            updated=[*(buffers if new else ()), *([] if out is None else [out])],
            outputs=outputs if out is None else outputs[1:],
            scratch=module.scratch(
                self.machine, tiling, self.shape, q.dtype, min(cache.page_size, tiling.kv_tokens)
            ),
            warpgroups={solo: 1, wide: 2, paired: 3}[module],
        )
        out = merge_splits(self.machine, f"{name}_merge", merges, partials, log_sums, out, tiling.q_tokens)
        return out, tuple(written) or buffers
