"""Paged attention for NVIDIA GPUs, in Pallas's Triton dialect.

K and V are separate buffers of [pages, kv_heads, page_size, head_dim], so one head's page is one run of
memory. An 8-bit cache adds their scales, each [pages, kv_heads, page_size]. A latent has those of K alone.

A step of decodes is two launches: write and attend, then merge. Any other step writes, then attends and
merges twice: with large tiles for the prefill chunks, and with small ones for the decodes and drafts.
"""

import jax
import jax.numpy as jnp
import numpy as np

from pagejax.pallas_kernels.attention.backends import Buffers, StoredKV
from pagejax.pallas_kernels.attention.batch import PagedBatch, query_lens
from pagejax.pallas_kernels.attention.limits import Limits
from pagejax.pallas_kernels.attention.options import AttentionOptions
from pagejax.pallas_kernels.attention.plans import decode_tiles, prefill_tiles
from pagejax.pallas_kernels.attention.quantize import from_stored_form, stored_form
from pagejax.pallas_kernels.attention.triton.kernel import attend_tiles
from pagejax.pallas_kernels.attention.triton.tuning import Shape, TableEntry, choose_tilings
from pagejax.pallas_kernels.attention.triton.write import write

HEAD_AXIS = 1
LIMITS = Limits(max_head_dim=512, max_latent_dim=576)


def pack(k: jax.Array, v: jax.Array | None, dtype: np.dtype) -> Buffers:
    # Pallas turns to 64-bit offsets above 2**32 bytes, but 32-bit ones wrap at 2**31 elements.
    if dtype.itemsize == 1 and 2**31 < k.size <= 2**32:
        page_elements = k.size // len(k)
        raise ValueError(
            f"The triton backend cannot address an 8-bit cache of {len(k)} pages of this shape. "
            f"Set num_pages to at most {2**31 // page_elements} or above {2**32 // page_elements}."
        )
    return tuple(jnp.swapaxes(x, 1, 2) for x in stored_form(k, v, dtype))


def unpack(cache: StoredKV) -> tuple[jax.Array, jax.Array]:
    return from_stored_form(tuple(jnp.swapaxes(x, 1, 2) for x in cache.buffers), cache.dtype, cache.value_dim)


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
    shape = Shape(
        group=q.shape[1] // cache.num_kv_heads,
        head_dim=q.shape[2],
        q_dtype=q.dtype,
        cache_dtype=cache.dtype,
        value_dim=cache.value_dim,
    )
    small, large = choose_tilings(shape, options.block_sizes, options.decode_only, table_entry)
    buffers, new_rows, out = cache.buffers, stored_form(k, v, cache.dtype), None
    if new_rows and not options.decode_only:
        buffers, new_rows = write(new_rows, buffers, batch, options), ()
    if not options.decode_only:
        tiles = prefill_tiles(batch, len(q), small.q_tokens + 1, large.q_tokens, options)
        out, _ = attend_tiles(
            "paged_prefill", q, sinks, buffers, batch.page_table, tiles, shape, large, options
        )
    return attend_tiles(
        "paged_decode",
        q,
        sinks,
        buffers,
        batch.page_table,
        decode_tiles(batch, small.q_tokens, options),
        shape,
        small,
        options,
        out=out,
        first_padding=query_lens(batch).sum(),
        new_rows=new_rows,
    )
