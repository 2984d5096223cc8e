"""The engine's choices where an option is left open: batch limits, buckets and the size of the KV pool."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from pagejax.runtime.device.step_buffer import Bucket
from pagejax.runtime.values.options import EngineOptions

GB = 2**30
_MAX_CPU_POOL_BYTES = 2 * GB


def batch_limits(options: EngineOptions, platform: str) -> tuple[int, int]:
    """`max_num_seqs` and `max_num_batched_tokens`. The default of one yields to the other's value."""
    default_seqs, default_tokens = (64, 512) if platform == "cpu" else (256, 2048)
    num_tokens = options.max_num_batched_tokens or max(default_tokens, options.max_num_seqs or 0)
    return options.max_num_seqs or min(default_seqs, num_tokens), num_tokens


def default_page_size(backend: str, max_num_seqs: int, max_model_len: int) -> int:
    page_size = 16
    if backend == "tpu":  # its page table must fit in scalar memory
        from pagejax.pallas_kernels.attention.tpu.backend import MAX_PAGE_TABLE_ENTRIES

        while max_num_seqs * -(-max_model_len // page_size) > max(MAX_PAGE_TABLE_ENTRIES, max_num_seqs):
            page_size *= 2
    return page_size


def make_buckets(
    platform: str, max_num_seqs: int, max_num_tokens: int, page_size: int, num_drafts: int
) -> tuple[Bucket, ...]:
    """The decode-only buckets and then the mixed ones, each from the smallest up."""
    if platform == "cpu":
        decode_sizes = _doubling(1, max_num_seqs)
        mixed_sizes = _doubling(4 if num_drafts else 16, max_num_tokens)
    else:
        # A small step waits for the weights, so its padding is free. A large one pays for every token.
        decode_sizes = _doubling(8, max_num_seqs)
        mixed_sizes = _doubling(64, max_num_tokens)
        mixed_sizes = sorted({*mixed_sizes, *(size * 3 // 4 for size in mixed_sizes if size >= 512)})

    def bucket(num_tokens: int, decode_only: bool) -> Bucket:
        num_seqs = min(num_tokens, max_num_seqs)
        num_rows = min(num_tokens, max_num_seqs * (1 + num_drafts))
        return Bucket(num_tokens, num_seqs, num_rows, num_tokens // page_size + 2 * num_seqs, decode_only)

    return (*(bucket(size, True) for size in decode_sizes), *(bucket(size, False) for size in mixed_sizes))


def host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def device_memory(mesh: jax.sharding.Mesh) -> tuple[int, int]:
    """The bytes that JAX may use on each device, and the most that any of them has in use."""
    limit, in_use = _local_memory(mesh.local_devices)
    if mesh.is_multi_process:  # all hosts must arrive at the same pool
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


def pool_pages(
    options: EngineOptions, *, limit: int, taken: dict[str, int], page_bytes: int, most_useful: int
) -> int:
    """The pages per rank. `limit`, `taken` (by what) and `page_bytes` are bytes on one device."""
    budget = limit if options.num_pages else int(limit * options.gpu_memory_utilization)
    num_fitting = (budget - sum(taken.values())) // page_bytes
    if (options.num_pages or 1) <= num_fitting:
        return options.num_pages or min(num_fitting, most_useful)
    uses = ", ".join(f"{name} {size / GB:.2f} GB" for name, size in taken.items() if size)
    wanted = f"of {count} pages ({count * page_bytes / GB:.2f} GB) " if (count := options.num_pages) else ""
    fix = (
        f"Lower num_pages to {num_fitting} or leave it unset."
        if num_fitting > 0
        else "Raise gpu_memory_utilization or tensor_parallel_size, or lower max_num_batched_tokens."
    )
    raise ValueError(
        f"The KV cache {wanted}does not fit in memory: each device offers {budget / GB:.2f} GB, "
        f"less {uses}. {fix}"
    )


def most_useful_pages(
    platform: str, num_devices: int, page_bytes: int, page_elements: int, num_pages_in_use: int
) -> int:
    """Where the default pool stops though memory is left. A full batch holds `num_pages_in_use`."""
    if platform == "cpu":
        return max(1, min(_MAX_CPU_POOL_BYTES // num_devices // page_bytes, 4 * num_pages_in_use))
    return (2**31 - 1) // page_elements  # kernels index a layer's buffer with int32


def _doubling(first: int, last: int) -> list[int]:
    sizes = []
    while first < last:
        sizes.append(first)
        first *= 2
    return [*sizes, last]
