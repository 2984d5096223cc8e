"""How much memory there is, and how many pages it leaves for the KV cache and its host tier."""

import dataclasses
import logging
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from pagejax.models import ModelShape, Params
from pagejax.models.quantization import float_target, quantized_in
from pagejax.runtime.device.setup.cache_plan import CachePlan
from pagejax.runtime.device.setup.page_layout import PageLayout
from pagejax.runtime.device.setup.sizing import BatchSizes
from pagejax.runtime.device.step_buffer import SCORE_ROWS, Bucket
from pagejax.runtime.values.options import EngineOptions
from pagejax.scheduler import SchedulerConfig
from pagejax.scheduler.cache.spans import longest_sequence, parts_for, spans_of

_logger = logging.getLogger(__name__)

GB = 2**30
_MAX_CPU_POOL_BYTES = 2 * GB
_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_JAX_FRACTION, _AMPLE_FRACTION = 0.75, 0.95  # of a GPU's memory


class Pool(NamedTuple):
    num_pages: int  # of each rank
    num_host_pages: int  # of all ranks together
    max_model_len: int  # which the pages of one rank hold


@dataclasses.dataclass(frozen=True)
class Budget:
    """The bytes of one device."""

    options: EngineOptions
    platform: str
    limit: int  # what JAX may use
    taken: Mapping[str, int]  # by what, the cache aside

    @property
    def offered(self) -> int:
        return self.limit if self.options.num_pages else int(self.limit * self.options.gpu_memory_utilization)

    @property
    def free(self) -> int:
        return self.offered - sum(self.taken.values())

    @property
    def most_by_default(self) -> int:
        """Where a pool stops that no option sizes. A CPU's memory is not the engine's alone."""
        num_devices = self.options.data_parallel_size * self.options.tensor_parallel_size
        return min(self.free, _MAX_CPU_POOL_BYTES // num_devices) if self.platform == "cpu" else self.free

    def pages_wanted(self, layout: PageLayout) -> int:
        return self.options.num_pages or self.most_by_default // layout.page_bytes

    def fraction_advice(self, num_bytes: int) -> str:
        """How to get this much for the cache from the part of a GPU that JAX leaves alone, if that has it."""
        name = next((name for name in _FRACTION_VARIABLES if os.environ.get(name)), _FRACTION_VARIABLES[-1])
        if self.platform != "gpu" or num_bytes <= self.free:
            return ""
        fraction = float(os.environ.get(name) or _JAX_FRACTION)
        if dataclasses.replace(self, limit=int(self.limit / fraction * _AMPLE_FRACTION)).free < num_bytes:
            return ""
        return (
            f" JAX uses only {fraction:.0%} of the card: it fits with {name}={_AMPLE_FRACTION} "
            "set before JAX starts."
        )


def size_pool(budget: Budget, cache: CachePlan, batch: BatchSizes, wanted_len: int) -> Pool:
    options, windows = budget.options, cache.pages.windows
    sizes = SchedulerConfig(
        num_pages=1,
        page_size=cache.page_size,
        max_num_seqs=1,
        max_num_batched_tokens=batch.max_num_batched_tokens,
        windows=windows,
    )
    # What the user has asked for must fit, and otherwise anything will do.
    num_needed = options.num_pages or -(
        -parts_for(spans_of(sizes), options.max_model_len or 1) // len(windows)
    )
    advice = budget.fraction_advice(num_needed * cache.page_bytes)
    num_fitting = budget.free // max(1, cache.page_bytes)
    if (options.num_pages or 1) > num_fitting:
        raise ValueError(_does_not_fit(budget, cache, num_fitting) + advice)
    num_pages = options.num_pages or min(num_fitting, _most_useful(budget, cache, batch, wanted_len))
    if (num_tokens := longest_sequence(dataclasses.replace(sizes, num_pages=num_pages))) < wanted_len:
        if options.max_model_len:
            raise ValueError(
                f"max_model_len is {wanted_len}, but the KV cache holds {num_tokens} tokens. "
                f"Lower max_model_len, or raise num_pages or gpu_memory_utilization.{advice}"
            )
        _logger.warning(
            "max_model_len is clamped from %d to the KV cache's %d tokens.", wanted_len, num_tokens
        )
    host_page_bytes = cache.pages.page_bytes * options.tensor_parallel_size  # without a draft model's KV
    num_host_pages = _num_host_pages(options.host_cache_gb, host_page_bytes)
    return Pool(num_pages, num_host_pages, min(wanted_len, num_tokens))


def activation_bytes(options: EngineOptions, shape: ModelShape, largest: Bucket, dtype: np.dtype) -> int:
    """An upper estimate of the peak on one device."""
    # Experts may see the tokens of all ranks, but only in the model's dtype. A rank's own may be in float32.
    num_ranks = options.data_parallel_size if options.enable_expert_parallel else 1
    width = 3 * shape.activation_width + 8 * shape.hidden_size
    layer = max(4, num_ranks * dtype.itemsize) * largest.num_tokens * width
    logits = 4 * max(largest.num_rows, SCORE_ROWS) * shape.vocab_size
    return layer + 8 * logits  # the token tables, and the sampler's stages for two steps in flight


def dequantized_bytes(abstract: Params) -> int:
    """A product that no kernel serves holds its weight, or one expert's, as floats while it runs."""
    floats = map(float_target, quantized_in(abstract).values())
    sizes = (math.prod(w.sharding.shard_shape(w.shape)[-2:]) * w.dtype.itemsize for w in floats)
    return int(max(sizes, default=0))


def host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def device_memory(mesh: jax.sharding.Mesh) -> tuple[int, int]:
    """The bytes that JAX may use on each device, and the most that any of them has in use."""
    limit, in_use = _local_memory(mesh.local_devices)
    if mesh.is_multi_process:  # all processes must arrive at the same pool
        megabytes = multihost_utils.process_allgather(np.array([limit >> 20, in_use >> 20], np.int32))
        return int(megabytes[:, 0].min()) << 20, int(megabytes[:, 1].max()) << 20
    return limit, in_use


def _local_memory(devices: Sequence[Any]) -> tuple[int, int]:
    if devices[0].platform == "cpu":
        return host_memory() // len(devices), 0
    stats = [device.memory_stats() or {} for device in devices]
    if not all(stat.get("bytes_limit") for stat in stats):
        raise ValueError("JAX reports no memory limit for these devices. Unset XLA_PYTHON_CLIENT_ALLOCATOR.")
    return min(stat["bytes_limit"] for stat in stats), max(stat["bytes_in_use"] for stat in stats)


def _does_not_fit(budget: Budget, cache: CachePlan, num_fitting: int) -> str:
    uses = ", ".join(f"{name} {size / GB:.2f} GB" for name, size in budget.taken.items() if size)
    count = budget.options.num_pages
    wanted = f"of {count} pages ({count * cache.page_bytes / GB:.2f} GB) " if count else ""
    fix = (
        f"Lower num_pages to {num_fitting} or leave it unset."
        if num_fitting > 0
        else "Raise gpu_memory_utilization or tensor_parallel_size, or lower max_num_batched_tokens."
    )
    return (
        f"The KV cache {wanted}does not fit in memory: each device offers {budget.offered / GB:.2f} GB, "
        f"less {uses}. {fix}"
    )


def _most_useful(budget: Budget, cache: CachePlan, batch: BatchSizes, max_model_len: int) -> int:
    """Where the default pool stops though memory is left."""
    if budget.platform != "cpu":
        return cache.max_pool_pages
    full_batch = batch.max_num_seqs * cache.pages_for(max_model_len)
    allowed = budget.most_by_default // max(1, cache.page_bytes)
    return max(1, min(allowed, 4 * full_batch, cache.max_pool_pages))


def _num_host_pages(size_gb: float, page_bytes: int) -> int:
    if size_gb and not page_bytes <= size_gb * GB <= host_memory():
        raise ValueError(
            f"host_cache_gb is {size_gb}, but must lie between one page ({page_bytes / GB:.2g} GB) "
            f"and this host's memory ({host_memory() / GB:.0f} GB)."
        )
    return int(size_gb * GB // page_bytes) if size_gb else 0
