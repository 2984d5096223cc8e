"""Where a model runs and in what: the mesh, the attention backend and the dtypes."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from pagejax.pallas_kernels import gpu
from pagejax.pallas_kernels.attention.backends import PLATFORMS, choose_backend
from pagejax.pallas_kernels.attention.quantize import FP8, INT8
from pagejax.runtime.values.options import EngineOptions

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Target:
    mesh: Mesh  # ("data", "tensor"), perhaps of compile-only devices
    platform: str
    backend: str
    dialect: str  # of a GPU's other kernels: the backend's, or "auto" to let each take its best
    interpret: bool
    dtype: np.dtype
    cache_dtype: np.dtype

    @property
    def num_ranks(self) -> int:
        return int(self.mesh.shape["data"])

    @property
    def num_shards(self) -> int:
        """The devices of one rank."""
        return int(self.mesh.shape["tensor"])

    @property
    def by_rank(self) -> NamedSharding:
        return NamedSharding(self.mesh, P("data"))

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, P())

    @property
    def readable(self) -> NamedSharding:
        """The sharding of what the host reads: of several processes, each needs its own whole copy."""
        return self.replicated if self.mesh.is_multi_process else self.by_rank

    def on_each_rank(self, shape: tuple[int, ...], dtype: DTypeLike = jnp.int32) -> jax.ShapeDtypeStruct:
        """An array of which every rank holds a part of this shape."""
        return jax.ShapeDtypeStruct((self.num_ranks * shape[0], *shape[1:]), dtype, sharding=self.by_rank)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Shuts out the caller's own mesh and JAX settings, and makes float32 mean float32."""
        precision = "highest" if self.dtype == jnp.float32 else "default"
        with (
            jax.set_mesh(self.mesh),
            gpu.attention_backend(self.dialect),
            jax.default_matmul_precision(precision),
            jax.enable_x64(False),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            yield

    @property
    def compiler_options(self) -> dict[str, Any]:
        """For the model's step."""
        if self.platform == "cpu":
            from pagejax.pallas_kernels.attention.xla.backend import CPU_COMPILER_OPTIONS

            return dict(CPU_COMPILER_OPTIONS)
        if self.platform != "gpu":
            return {}
        options = {
            "xla_gpu_enable_triton_gemm": False,  # cuBLAS is faster at batch 64, and needs less tuning
            "xla_gpu_dot_merger_threshold_mb": 0,  # merging Q, K and V would join their weights in every step
        }
        # Independent kernels overlap, which hides their launches. It is unproven beside collectives.
        overlap = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}
        return options | overlap if self.mesh.size == 1 else options


def choose_target(options: EngineOptions, mesh: Mesh, checkpoint_dtype: np.dtype) -> Target:
    platform = mesh.devices.flat[0].platform
    dtype = auto_dtype(platform, checkpoint_dtype) if options.dtype == "auto" else jnp.dtype(options.dtype)
    backend = choose_backend(options.attention_backend, platform, options.page_size, dtype)
    is_open = platform == "gpu" and options.attention_backend == "auto" and backend == gpu.preferred_dialect()
    return Target(
        mesh=mesh,
        platform=platform,
        backend=backend,
        dialect="auto" if is_open else backend,
        interpret=_choose_interpret(options.interpret, backend, platform, mesh.size),
        dtype=dtype,
        cache_dtype={"auto": dtype, "int8": INT8, "fp8": FP8}[options.kv_cache_dtype],
    )


def auto_dtype(platform: str, checkpoint_dtype: np.dtype) -> np.dtype:
    if platform == "tpu" and checkpoint_dtype == jnp.float16:
        _logger.info("The checkpoint is float16, which a TPU lacks, so the model runs in bfloat16.")
        return np.dtype("bfloat16")
    return np.dtype(np.float32) if platform == "cpu" else checkpoint_dtype


def _choose_interpret(interpret: bool | None, backend: str, platform: str, num_devices: int) -> bool:
    if backend == "xla":
        if interpret:
            raise ValueError(
                "interpret is for the Pallas backends: set attention_backend to tpu, mosaic or triton."
            )
        return False
    interpret = platform == "cpu" if interpret is None else interpret
    if not interpret and platform not in PLATFORMS[backend]:
        raise ValueError(f"attention_backend {backend} cannot run on a {platform} unless it is interpreted.")
    if interpret and backend == "mosaic" and num_devices > 1:  # it takes another device's barriers for leaks
        raise ValueError("Mosaic's interpreter serves one device. Use one, or interpret the triton backend.")
    return interpret
