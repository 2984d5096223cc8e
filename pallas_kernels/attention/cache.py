"""The paged KV cache of one layer."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from pagejax.pallas_kernels.attention.backends import StoredKV, choose_backend, load_backend

_DTYPES = ("float32", "bfloat16", "float16", "int8", "float8_e4m3fn")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class KVCache(StoredKV):
    """A pytree of buffers in the layout of its backend. Every buffer has the page as its first axis.

    The static fields describe one shard, which is what `paged_attention` sees under `jax.shard_map`.
    """

    def partition_spec(self, page_axis: str | None, head_axis: str | None) -> PartitionSpec:
        """The spec of every buffer when pages and KV heads are sharded over these mesh axes."""
        between = [None] * (load_backend(self.backend).HEAD_AXIS - 1)
        return PartitionSpec(page_axis, *between, head_axis)

    def read_pages(self, page_ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        """K and V of these pages, each [len(page_ids), page_size, kv_heads, head_dim].

        A latent cache's V is the first `value_dim` columns of its K.
        """
        return load_backend(self.backend).unpack(jax.tree.map(lambda buffer: buffer[page_ids], self))

    def write_pages(self, page_ids: jax.Array, k: jax.Array, v: jax.Array | None = None) -> "KVCache":
        """The cache with these pages replaced by K and V as `read_pages` gives them, or by a latent's K."""
        if (v is None) != (self.value_dim is not None):
            raise ValueError("The pages of a latent cache take k alone, and those of any other take k and v.")
        shape, shapes = (
            (len(page_ids), self.page_size, self.head_dim),
            [x.shape for x in (k, v) if x is not None],
        )
        if (
            k.shape != shapes[-1] or k.shape[:2] + k.shape[3:] != shape
        ):  # a whole array has every shard's heads
            expected, actual = "[{}, {}, kv_heads, {}]".format(*shape), " and ".join(map(str, shapes))
            raise ValueError(f"For these pages k and v must be {expected}, got {actual}.")
        pages = load_backend(self.backend).pack(k, v, self.dtype)
        buffers = tuple(old.at[page_ids].set(new) for old, new in zip(self.buffers, pages, strict=True))
        return dataclasses.replace(self, buffers=buffers)


def new_kv_cache(
    num_pages: int,
    page_size: int,
    num_kv_heads: int,
    head_dim: int,
    dtype: DTypeLike,
    backend: str = "auto",
    *,
    value_dim: int | None = None,
) -> KVCache:
    """An empty cache. In int8 or float8_e4m3fn it quantises what is written, with a scale per token and head.

    With `value_dim` it is a latent cache: it has one head and stores K alone, whose first columns serve as V.
    """
    dtype = jnp.dtype(dtype)
    backend = choose_backend(backend, None, page_size, dtype)
    if min(num_pages, num_kv_heads, head_dim) < 1:
        raise ValueError(f"A KV cache needs positive sizes, got {num_pages=}, {num_kv_heads=}, {head_dim=}.")
    if page_size < 1 or page_size & (page_size - 1):
        raise ValueError(f"page_size must be a power of two, got {page_size}.")
    if dtype.name not in _DTYPES:
        raise ValueError(f"A KV cache holds {', '.join(_DTYPES)}, not {dtype.name}.")
    if value_dim is not None and (num_kv_heads != 1 or not 0 < value_dim <= head_dim):
        raise ValueError(
            "A latent cache has one head, and a value_dim from 1 to its head_dim, "
            f"got {num_kv_heads=}, {head_dim=}, {value_dim=}."
        )
    load_backend(backend).LIMITS.check_cache(backend, page_size, head_dim, value_dim, dtype)
    pages = jax.ShapeDtypeStruct((num_pages, page_size, num_kv_heads, head_dim), jnp.float32)
    layout = jax.eval_shape(
        lambda kv: load_backend(backend).pack(kv, None if value_dim else kv, dtype), pages
    )
    return KVCache(
        buffers=tuple(jnp.zeros(buffer.shape, buffer.dtype) for buffer in layout),
        backend=backend,
        page_size=page_size,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        dtype=dtype,
        value_dim=value_dim,
    )
