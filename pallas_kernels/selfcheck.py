"""Holds a backend to the reference on random batches: at the engine's start-up, and in the tests."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pagejax.pallas_kernels.attention import reference
from pagejax.pallas_kernels.attention.api import paged_attention
from pagejax.pallas_kernels.attention.backends import resolve_backend
from pagejax.pallas_kernels.attention.batch import PagedBatch
from pagejax.pallas_kernels.attention.cache import new_kv_cache
from pagejax.pallas_kernels.attention.quantize import FP8, has_scales
from pagejax.pallas_kernels.attention.reference import Array

# For unit normal inputs, relative to 1 + |answer|. Weights and outputs are rounded to the narrow types.
_TOLERANCES = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


class KernelMismatchError(RuntimeError):
    """An attention backend gave a wrong answer on this device."""


class Problem(NamedTuple):
    """The inputs of one call, in NumPy. The pages are what the cache holds before it."""

    q: Array
    k: Any  # an array, or None in a call that only reads
    v: Any  # likewise
    k_pages: Array  # [pages, page_size, kv_heads, head_dim]
    v_pages: Array
    batch: PagedBatch

    def read_only(self) -> "Problem":
        """The same call, after another has written the new tokens."""
        k_pages = reference.write_tokens(self.k_pages, self.k, self.batch)
        v_pages = reference.write_tokens(self.v_pages, self.v, self.batch)
        return Problem(self.q, None, None, k_pages, v_pages, self.batch)


class Result(NamedTuple):
    """The output of one call, and what `read_pages` gives after it."""

    out: Array
    k_pages: Array
    v_pages: Array


def check_backend(
    backend: str,
    *,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    page_size: int,
    dtype: DTypeLike,
    cache_dtype: DTypeLike,
    interpret: object,
    device: Any = None,
    value_dim: int | None = None,
) -> float:
    """The backend's error on a small mixed batch and on one of decodes. Raises `KernelMismatchError`."""
    backend = resolve_backend(backend, device and device.platform)
    mixed = [(1, 2 * page_size + 1), (21, 21), (1, 1), (7, page_size + 9)]
    errors = []
    for decode_only, lengths in ((False, mixed), (True, [(1, kv_len) for _, kv_len in mixed])):
        problem = random_problem(
            lengths,
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            page_size=page_size,
            dtype=dtype,
            num_tokens=8 if decode_only else 32,
            max_seqs=8,
        )
        on_device = jax.device_put(problem, device)
        options: dict[str, Any] = {"decode_only": decode_only, "interpret": interpret}
        result = run(on_device, backend, cache_dtype, value_dim=value_dim, **options)
        try:
            errors.append(verify(problem, result, cache_dtype, value_dim=value_dim))
        except KernelMismatchError as error:
            raise KernelMismatchError(f"The {backend} attention backend is wrong: {error}") from None
    return max(errors)


def random_problem(
    lengths: Sequence[tuple[int, int]],
    *,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    page_size: int,
    dtype: DTypeLike,
    num_tokens: int,
    max_seqs: int,
    max_pages: int | None = None,
    num_pages: int | None = None,
    seed: int = 0,
) -> Problem:
    """Sequences of these (new, total) lengths on shuffled pages. All that is unused is NaN or junk."""
    rng = np.random.default_rng(seed)
    page_counts = [-(-kv_len // page_size) for _, kv_len in lengths]
    num_pages = num_pages or sum(page_counts) + 3
    junk = np.array([-1, 0, 1, num_pages, 2**31 - 1, -(2**31)], np.int32)
    page_table = rng.choice(junk, (max_seqs, max_pages or max(page_counts, default=0) + 1))
    kv_lens, query_starts = rng.choice(junk, max_seqs), rng.choice(junk, max_seqs + 1)
    query_starts[: len(lengths) + 1] = np.cumsum([0, *(num_new for num_new, _ in lengths)])

    kv_pages = np.full((2, num_pages, page_size, num_kv_heads, head_dim), np.nan, dtype)
    owned_pages = np.split(rng.permutation(num_pages), np.cumsum(page_counts, dtype=int))
    for seq, (num_new, kv_len) in enumerate(lengths):
        page_table[seq, : page_counts[seq]], kv_lens[seq] = owned_pages[seq], kv_len
        pages, offsets = np.divmod(np.arange(kv_len - num_new), page_size)
        kv_pages[:, page_table[seq, pages], offsets] = rng.normal(size=(2, len(pages), *kv_pages.shape[3:]))

    def new_tokens(heads: int) -> Array:
        is_live = np.arange(num_tokens)[:, None, None] < query_starts[len(lengths)]
        return np.where(is_live, rng.normal(size=(num_tokens, heads, head_dim)), np.nan).astype(dtype)

    q, k, v = new_tokens(num_heads), new_tokens(num_kv_heads), new_tokens(num_kv_heads)
    fields: list[Any] = [page_table, kv_lens, query_starts, np.int32(len(lengths))]
    return Problem(q, k, v, kv_pages[0], kv_pages[1], PagedBatch(*fields))


def run(
    problem: Problem,
    backend: str,
    cache_dtype: DTypeLike,
    *,
    value_dim: int | None = None,
    sinks: Array | None = None,
    **options: Any,
) -> Result:
    """Fills a cache, calls `paged_attention` with these options, and reads the cache back.

    With `value_dim` the cache is a latent, which has no use for the problem's V.
    """
    result = _run(problem, sinks, backend, jnp.dtype(cache_dtype), value_dim, tuple(options.items()))
    return Result(*jax.device_get(result))


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _run(
    problem: Any, sinks: Any, backend: str, cache_dtype: np.dtype, value_dim: int | None, options: Any
) -> tuple[jax.Array, ...]:
    num_pages, page_size, num_kv_heads, head_dim = problem.k_pages.shape
    page_ids = jnp.arange(num_pages)
    v, v_pages = (None, None) if value_dim else (problem.v, problem.v_pages)
    cache = new_kv_cache(
        num_pages, page_size, num_kv_heads, head_dim, cache_dtype, backend, value_dim=value_dim
    )
    cache = cache.write_pages(page_ids, problem.k_pages, v_pages)
    out, cache = paged_attention(problem.q, problem.k, v, cache, problem.batch, sinks=sinks, **dict(options))
    return out, *cache.read_pages(page_ids)


def verify(
    problem: Problem, result: Result, cache_dtype: DTypeLike, *, value_dim: int | None = None, **options: Any
) -> float:
    """The output's error against `reference.attend` with these options. Raises `KernelMismatchError`."""
    cache_dtype = jnp.dtype(cache_dtype)
    written = problem if problem.k is None else problem.read_only()
    if not _is_stored(written.k_pages, result.k_pages, cache_dtype):
        raise KernelMismatchError("the cache does not hold the K that was written to it.")
    v_pages, v_dtype = written.v_pages, cache_dtype
    if value_dim:
        v_pages, v_dtype = result.k_pages[..., :value_dim], result.k_pages.dtype
    if not _is_stored(v_pages, result.v_pages, v_dtype):
        raise KernelMismatchError("the cache does not hold the V that was written to it.")
    # Attention reads the cache, so its rounding or quantisation is part of the right answer.
    expected = reference.attend(problem.q, result.k_pages, result.v_pages, problem.batch, **options)
    error = float((np.abs(result.out.astype(np.float64) - expected) / (1 + np.abs(expected))).max())
    tolerance = max(_TOLERANCES[problem.q.dtype.name], _TOLERANCES.get(cache_dtype.name, 0))
    if not error <= tolerance:
        raise KernelMismatchError(f"its output is off the reference by {error:.2g} (limit {tolerance:.2g}).")
    return error


def _is_stored(written: Array, read: Array, cache_dtype: np.dtype) -> bool:
    read = read.astype(np.float32)
    if not has_scales(cache_dtype):
        return np.array_equal(written.astype(cache_dtype).astype(np.float32), read, equal_nan=True)
    written = written.astype(np.float32)
    largest = np.abs(written).max(-1, keepdims=True)
    # Half a step. FP8 has 8 steps to a doubling, and drops what lies below its 15 doublings.
    limit = np.maximum(np.abs(written) / 16, largest / (448 * 64)) if cache_dtype == FP8 else largest / 254
    return bool(np.where(np.isnan(written), np.isnan(read), np.abs(written - read) <= 1.002 * limit).all())
