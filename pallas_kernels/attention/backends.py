"""What a backend provides, and how one is chosen."""

import dataclasses
import importlib
from typing import Any, Protocol, cast

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from pagejax.pallas_kernels.attention.batch import PagedBatch
from pagejax.pallas_kernels.attention.limits import Limits
from pagejax.pallas_kernels.attention.options import AttentionOptions
from pagejax.pallas_kernels.attention.quantize import has_scales
from pagejax.pallas_kernels.gpu import DIALECTS, preferred_dialect, why_unusable

BACKENDS = ("tpu", "mosaic", "triton", "xla")
_GPU = ("gpu", "cuda")
PLATFORMS = {"tpu": ("tpu",), "mosaic": _GPU, "triton": _GPU}
"""What each Pallas backend can be compiled for."""

Buffers = tuple[jax.Array, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class StoredKV:
    """The fields of a `KVCache`, which are all that a backend sees of it."""

    buffers: Buffers
    backend: str = dataclasses.field(metadata={"static": True})
    page_size: int = dataclasses.field(metadata={"static": True})
    num_kv_heads: int = dataclasses.field(metadata={"static": True})
    head_dim: int = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    value_dim: int | None = dataclasses.field(default=None, metadata={"static": True})
    """Set in a latent cache, which stores K alone. Its V is the first `value_dim` columns of K."""

    @property
    def num_pages(self) -> int:
        return self.buffers[0].shape[0]


class Backend(Protocol):
    """The names that each `<backend>/backend.py` defines. It alone knows the layout of its buffers."""

    HEAD_AXIS: int
    """The axis of every buffer along which shards of KV heads join. Axis 0 is always the page."""

    LIMITS: Limits

    def pack(self, k: jax.Array, v: jax.Array | None, dtype: np.dtype) -> Buffers:
        """Lays out K and V, each [pages, page_size, kv_heads, head_dim], or a latent's K alone."""

    def unpack(self, cache: StoredKV) -> tuple[jax.Array, jax.Array]:
        """The inverse of `pack`. An 8-bit cache gives float32."""

    def attend(
        self,
        q: jax.Array,
        k: jax.Array | None,
        v: jax.Array | None,
        cache: StoredKV,
        batch: PagedBatch,
        options: AttentionOptions,
        *,
        sinks: jax.Array | None = None,  # float32 [q_heads]
    ) -> tuple[jax.Array, Buffers]:
        """Writes what is given of K and V in place, then attends. The shapes are already checked."""


def resolve_backend(name: str, platform: str | None = None) -> str:
    """Turns "auto" into the backend for `platform`, by default the one that JAX runs on."""
    if name == "auto":
        platform = platform or jax.default_backend()
        return preferred_dialect() if platform in _GPU else "tpu" if platform == "tpu" else "xla"
    if name not in BACKENDS:
        raise ValueError(f"Unknown attention backend {name!r}. Choose auto, {', '.join(BACKENDS)}.")
    return name


def choose_backend(name: str, platform: str | None, page_size: int | None, *dtypes: np.dtype) -> str:
    """`resolve_backend`, but "auto" keeps to Triton for the pages and dtypes that only Triton serves."""
    backend = resolve_backend(name, platform)
    if name != "auto" or backend != "mosaic" or why_unusable("triton"):
        return backend
    limits = load_backend(backend).LIMITS
    has_dtypes = all(dtype.name in limits.floats or has_scales(dtype) for dtype in dtypes)
    return backend if has_dtypes and (page_size is None or page_size >= limits.min_page_size) else "triton"


def why_unavailable(name: str) -> str | None:
    """Why this version of JAX cannot run the backend here, and the cure."""
    return why_unusable(name) if name in DIALECTS else None


def load_backend(name: str) -> Backend:
    """Imports the backend on first use, so that one device's Pallas dialect never burdens another's."""
    if reason := why_unavailable(name):
        raise ValueError(reason)
    return cast(Backend, importlib.import_module(f"pagejax.pallas_kernels.attention.{name}.backend"))


def require_platform(x: jax.Array, backend: str) -> jax.Array:
    """Returns `x`, and refuses to be compiled for a platform that `backend` cannot run on.

    Only lowering knows the target: a CPU host may well be compiling for a TPU or a GPU.
    """
    return x if backend == "xla" else cast(jax.Array, _require_platform_p.bind(x, backend=backend))


def _lower_require_platform(context: mlir.LoweringRuleContext, x: Any, *, backend: str) -> list[Any]:
    for platform in context.module_context.platforms:
        if platform not in PLATFORMS[backend]:
            raise ValueError(
                f"The {backend} attention backend cannot be compiled for {platform}. Make the cache with "
                f"backend={resolve_backend('auto', platform)!r}, or pass interpret=True."
            )
    return [x]


_require_platform_p = Primitive("require_platform")
_require_platform_p.def_impl(lambda x, backend: x)
_require_platform_p.def_abstract_eval(lambda x, backend: x)
mlir.register_lowering(_require_platform_p, _lower_require_platform)
