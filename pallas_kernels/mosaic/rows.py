"""Stores some rows of a product's result. Mosaic has no masked store, so they pass through shared memory."""

import math
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pagejax.pallas_kernels.mosaic.machine import PER_COLUMN, Ref, load, plgpu, store

_PADDING = 8  # 16 bytes a row put the eight rows that a warp stores at once in different banks


def staging_buffer(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    return plgpu.SMEM((*shape[:-1], shape[-1] + _PADDING), dtype)


def stage(buffer: Ref, values: jax.Array) -> Ref:
    """Puts `values` in a `staging_buffer`, and returns where they are."""
    staged = buffer.at[:, : values.shape[1]]
    staged[...] = values.astype(buffer.dtype)
    return staged


def rows_layout(shape: tuple[int, ...]) -> Any:
    """Neighbouring values of a vector or a matrix in neighbouring threads, where they divide evenly."""
    per_thread, rest = divmod(math.prod(shape), 128)
    return PER_COLUMN if rest else plgpu.Layout.WG_STRIDED(shape, vec_size=math.gcd(per_thread, 8))


def load_rows(ref: Ref) -> jax.Array:
    return load(ref, rows_layout(ref.shape))


def copy_rows(
    source: Ref,
    first_source: jax.Array,
    destination: Ref,
    first_destination: jax.Array,
    count: jax.Array | int,
) -> None:
    """Copies `count` rows, if that is positive, in the longest runs that fit."""
    done: jax.Array | int = 0
    most = count if isinstance(count, int) else min(source.shape[0], destination.shape[0])
    for run in (size for size in (64, 8, 2, 1) if size <= most):

        def copy(_: jax.Array, done: jax.Array, run: int = run) -> jax.Array:
            read, written = (
                first + done if run == 1 else pl.ds(first + done, run)
                for first in (first_source, first_destination)
            )
            store(destination.at[written], load_rows(source.at[read]))
            return done + run

        done = lax.fori_loop(0, lax.div(count - done, run), copy, done)
