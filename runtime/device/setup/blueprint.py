"""Everything about an engine that is known before any memory is allocated: mesh, sizes, shapes, the step."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from pagejax.models import CausalLM, Params, open_model
from pagejax.pallas_kernels import KVCache, new_kv_cache
from pagejax.pallas_kernels.attention.backends import resolve_backend
from pagejax.runtime.device.forward import StepOutputs, StepState, forward
from pagejax.runtime.device.sampler import TokenTables
from pagejax.runtime.device.setup import sizing
from pagejax.runtime.device.step_buffer import Bucket, StepInputs
from pagejax.runtime.device.weights import bytes_to_place
from pagejax.runtime.values.options import EngineOptions

_logger = logging.getLogger(__name__)


class Blueprint:
    """Resolves the options for some devices. These may be compile-only ones, given their `memory_bytes`."""

    def __init__(
        self,
        options: EngineOptions,
        devices: Sequence[Any] | None = None,
        memory_bytes: int | None = None,
        params: Params | None = None,
    ) -> None:
        self.options = options
        self.source = open_model(
            options.model,
            load_format=options.load_format,
            weights=params is None,
            config=options.hf_config_path,
        )
        self.shape = self.source.shape
        self.mesh = _make_mesh(options, devices)
        self.num_ranks = options.data_parallel_size
        self.platform = self.mesh.devices.flat[0].platform
        self.backend = resolve_backend(options.attention_backend, self.platform)
        self.interpret = _choose_interpret(options.interpret, self.backend, self.platform)
        auto_dtype = "float32" if self.platform == "cpu" else self.source.dtype
        self.dtype = jnp.dtype(auto_dtype if options.dtype == "auto" else options.dtype)
        self.cache_dtype = (
            self.dtype if options.kv_cache_dtype == "auto" else jnp.dtype(options.kv_cache_dtype)
        )
        self.model = self.source.bind(self.mesh, self.dtype, expert_parallel=options.enable_expert_parallel)
        self.kv_heads_per_shard = max(1, self.shape.num_kv_heads // options.tensor_parallel_size)

        self.max_model_len = options.max_model_len or self.shape.max_model_len
        if self.max_model_len > self.shape.max_model_len:
            raise ValueError(
                f"max_model_len is {self.max_model_len}, beyond the model's {self.shape.max_model_len}."
            )
        self.max_num_seqs, self.max_num_batched_tokens = sizing.batch_limits(options, self.platform)
        self.page_size = options.page_size or sizing.default_page_size(
            self.backend, self.max_num_seqs, self.max_model_len
        )
        self.buckets = sizing.make_buckets(
            self.platform,
            self.max_num_seqs,
            self.max_num_batched_tokens,
            self.page_size,
            options.num_speculative_tokens,
        )
        self._size_pool(memory_bytes, params)
        self.max_pages = -(-self.max_model_len // self.page_size)

    @property
    def abstract_leaves(self) -> list[jax.ShapeDtypeStruct]:
        """The weights as the programs take them."""
        return jax.tree.leaves(self.model.abstract_params)

    def module(self, leaves: list[jax.Array]) -> CausalLM:
        return self.model.module(jax.tree.unflatten(jax.tree.structure(self.model.abstract_params), leaves))

    @functools.cached_property
    def abstract_cache(self) -> KVCache:
        """One layer's, of all ranks."""
        shard = self._cache_shard(self.num_pages)
        spec = shard.partition_spec("data", "tensor")

        def joined(buffer: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            shape = list(buffer.shape)
            shape[0] *= self.num_ranks
            shape[len(spec) - 1] *= self.mesh.shape["tensor"]
            return jax.ShapeDtypeStruct(shape, buffer.dtype, sharding=NamedSharding(self.mesh, spec))

        cache: KVCache = jax.tree.map(joined, shard)
        return cache

    @functools.cached_property
    def abstract_state(self) -> StepState:
        return StepState(
            caches=(self.abstract_cache.buffers,) * self.shape.num_layers,
            page_table=self.on_each_rank((self.max_num_seqs, self.max_pages)),
            last_tokens=self.on_each_rank((self.max_num_seqs,)),
            hidden=self.on_each_rank((self.max_num_batched_tokens, self.shape.hidden_size), self.dtype),
        )

    @property
    def abstract_tables(self) -> TokenTables:
        shape = (self.max_num_seqs, self.shape.vocab_size)
        return TokenTables(self.on_each_rank(shape), self.on_each_rank(shape, jnp.float32))

    @property
    def by_rank(self) -> NamedSharding:
        return NamedSharding(self.mesh, P("data"))

    @property
    def readable(self) -> NamedSharding:
        """The sharding of what the host reads: with several hosts, each needs its own whole copy."""
        return NamedSharding(self.mesh, P() if self.mesh.is_multi_process else P("data"))

    def on_each_rank(self, shape: tuple[int, ...], dtype: DTypeLike = jnp.int32) -> jax.ShapeDtypeStruct:
        """An array of which every rank holds a part of this shape."""
        return jax.ShapeDtypeStruct((self.num_ranks * shape[0], *shape[1:]), dtype, sharding=self.by_rank)

    def lower_forward(self, bucket: Bucket) -> jax.stages.Lowered:
        """The step for one bucket: `(params, state, buffer) -> (state, outputs)`, with the state donated."""

        def step(
            params: list[jax.Array], state: StepState, buffer: jax.Array
        ) -> tuple[StepState, StepOutputs]:
            model, cache = self.module(params), self.abstract_cache
            return forward(
                model, state, buffer, like=cache, bucket=bucket, mesh=self.mesh, interpret=self.interpret
            )

        outputs = StepOutputs._make([self.readable, self.by_rank, self.by_rank])
        jitted = jax.jit(
            step,
            donate_argnames="state",
            out_shardings=(shardings_of(self.abstract_state), outputs),
            compiler_options=_compiler_options(self.platform, self.mesh.size),
        )
        buffer = self.on_each_rank((sum(StepInputs.sizes(bucket)),))
        with self.tracing():
            return jitted.lower(self.abstract_leaves, self.abstract_state, buffer)

    def summary(self) -> str:
        devices = f"{self.num_ranks} x {self.mesh.shape['tensor']} {self.platform}"
        return (
            f"{self.options.model}: {self.dtype.name} on {devices}, {'interpreted ' * self.interpret}"
            f"{self.backend} attention, max_model_len {self.max_model_len}, {self.num_pages} pages of "
            f"{self.page_size} tokens a rank ({self.num_pages * self.page_bytes / sizing.GB:.2f} GB a device)"
        )

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Shuts out the caller's own mesh and JAX settings, and makes float32 mean float32."""
        precision = "highest" if self.dtype == jnp.float32 else "default"
        with (
            jax.set_mesh(self.mesh),
            jax.default_matmul_precision(precision),
            jax.enable_x64(False),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            yield

    def _cache_shard(self, num_pages: int) -> KVCache:
        sizes = (num_pages, self.page_size, self.kv_heads_per_shard, self.shape.head_dim)
        with self.tracing():
            shard: KVCache = jax.eval_shape(lambda: new_kv_cache(*sizes, self.cache_dtype, self.backend))
        return shard

    def _size_pool(self, memory_bytes: int | None, params: Params | None) -> None:
        page = self._cache_shard(1).buffers
        self.page_bytes = self.shape.num_layers * sum(part.size * part.dtype.itemsize for part in page)
        limit, in_use = (memory_bytes, 0) if memory_bytes else sizing.device_memory(self.mesh)
        taken = {
            "other arrays": in_use,
            "weights": bytes_to_place(self.model.abstract_params, params),
            "activations": self._activation_bytes(),
        }
        most_useful = sizing.most_useful_pages(
            self.platform,
            self.mesh.size,
            self.page_bytes,
            max(part.size for part in page),
            self.max_num_seqs * -(-self.max_model_len // self.page_size),
        )
        self.num_pages = sizing.pool_pages(
            self.options, limit=limit, taken=taken, page_bytes=self.page_bytes, most_useful=most_useful
        )
        if (pool_tokens := self.num_pages * self.page_size) < self.max_model_len:
            if self.options.max_model_len:
                raise ValueError(
                    f"max_model_len is {self.max_model_len}, but the KV cache holds {pool_tokens} tokens. "
                    "Lower max_model_len, or raise num_pages or gpu_memory_utilization."
                )
            _logger.warning(
                "max_model_len is clamped from %d to the KV cache's %d tokens.",
                self.max_model_len,
                pool_tokens,
            )
            self.max_model_len = pool_tokens

    def _activation_bytes(self) -> int:
        """An upper estimate of the peak on one device."""
        largest = self.buckets[-1]
        num_tokens = largest.num_tokens * (self.num_ranks if self.options.enable_expert_parallel else 1)
        layer = 4 * num_tokens * (3 * self.shape.activation_width + 8 * self.shape.hidden_size)
        logits = 4 * math.prod((max(largest.num_rows, SCORE_ROWS), self.shape.vocab_size))
        return layer + 8 * logits  # the token tables, and the sampler's stages for two steps in flight


SCORE_ROWS = 64
"""Prompt logprobs are computed this many tokens at a time, which bounds their memory."""


def shardings_of(abstract: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, abstract)


def _make_mesh(options: EngineOptions, devices: Sequence[Any] | None) -> Mesh:
    shape = (options.data_parallel_size, options.tensor_parallel_size)
    available = list(jax.devices() if devices is None else devices)
    if devices is None and math.prod(shape) < len(available):  # each host then has an engine of its own
        devices = available = list(jax.local_devices())
    if math.prod(shape) > len(available):
        hint = " On a CPU, set JAX_NUM_CPU_DEVICES before importing JAX." * (available[0].platform == "cpu")
        raise ValueError(
            f"data_parallel_size x tensor_parallel_size is {shape[0]} x {shape[1]}, "
            f"but there are only {len(available)} devices.{hint}"
        )
    if devices is None and math.prod(shape) == len(available):
        grid = jax.make_mesh(shape, ("data", "tensor")).devices  # follows the interconnect
    else:
        grid = np.array(available[: math.prod(shape)]).reshape(shape)
    return Mesh(grid, ("data", "tensor"), axis_types=(jax.sharding.AxisType.Auto,) * 2)


def _choose_interpret(interpret: bool | None, backend: str, platform: str) -> bool:
    if backend == "xla":
        if interpret:
            raise ValueError("interpret is for the Pallas backends: set attention_backend to tpu or triton.")
        return False
    interpret = platform == "cpu" if interpret is None else interpret
    if not interpret and backend != resolve_backend("auto", platform):
        raise ValueError(f"attention_backend {backend} cannot run on a {platform} unless it is interpreted.")
    return interpret


def _compiler_options(platform: str, num_devices: int) -> dict[str, Any]:
    if platform == "cpu":
        from pagejax.pallas_kernels.attention.xla.backend import CPU_COMPILER_OPTIONS

        return dict(CPU_COMPILER_OPTIONS)
    if platform == "gpu":
        options = {
            "xla_gpu_enable_triton_gemm": False,  # cuBLAS is faster at batch 64, and needs less tuning
            "xla_gpu_dot_merger_threshold_mb": 0,  # merging Q, K and V would join their weights in every step
        }
        # Independent kernels overlap, which hides their launches. It is unproven beside collectives.
        overlap = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}
        return options | overlap if num_devices == 1 else options
    return {}
