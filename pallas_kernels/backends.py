"""What a backend provides, and how one is chosen."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Protocol, cast

import jax
import numpy as np

if TYPE_CHECKING:
    from pagejax.pallas_kernels.batch import PagedBatch
    from pagejax.pallas_kernels.cache import KVCache
    from pagejax.pallas_kernels.options import AttentionOptions

BACKENDS = ("tpu", "triton", "xla")

Buffers = tuple[jax.Array, ...]


class Backend(Protocol):
    """The names that each `<backend>_backend` module defines. It alone knows the layout of its buffers."""

    HEAD_AXIS: int
    """The axis of every buffer along which shards of KV heads join. Axis 0 is always the page."""

    def pack(self, k: jax.Array, v: jax.Array, dtype: np.dtype) -> Buffers:
        """Lays out K and V, each [pages, page_size, kv_heads, head_dim]. Raises if it cannot serve them."""

    def unpack(self, cache: KVCache) -> tuple[jax.Array, jax.Array]:
        """The inverse of `pack`. An int8 cache gives float32."""

    def attend(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        cache: KVCache,
        batch: PagedBatch,
        options: AttentionOptions,
    ) -> tuple[jax.Array, Buffers]:
        """Writes K and V in place, then attends. The arguments' shapes are already checked."""


def resolve_backend(name: str, platform: str | None = None) -> str:
    """Turns "auto" into the backend for `platform`, by default the one that JAX runs on."""
    if name == "auto":
        return {"tpu": "tpu", "gpu": "triton", "cuda": "triton"}.get(platform or jax.default_backend(), "xla")
    if name not in BACKENDS:
        raise ValueError(f"Unknown attention backend {name!r}. Choose auto, {', '.join(BACKENDS)}.")
    return name


def load_backend(name: str) -> Backend:
    """Imports the backend on first use, so that one device's Pallas dialect never burdens another's."""
    return cast(Backend, importlib.import_module(f"pagejax.pallas_kernels.{name}_backend"))
