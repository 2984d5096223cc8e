"""Random weights, made on the devices."""

import functools
import zlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from pagejax.models.loading.loader import Targets


def load_dummy(targets: Targets, seed: int) -> dict[str, jax.Array]:
    """Random weights that keep activations near 1. They depend on the seed and the name, not on the mesh."""
    arrays = {}
    for name, target in targets.items():
        if len(target.shape) < 2:
            mean, spread = (0.0 if name.endswith("bias") else 1.0), 0.1
        else:
            fan_in = target.shape[0 if name.endswith("kernel") else -1]  # Flax's own layers are [in, out]
            mean, spread = 0.0, (3 / fan_in) ** 0.5
        key = np.uint32(zlib.crc32(f"{seed} {name}".encode()))
        arrays[name] = _uniform(target)(key, mean, spread)
    return arrays


@functools.lru_cache(maxsize=64)
def _uniform(target: jax.ShapeDtypeStruct) -> Callable[[np.uint32, float, float], jax.Array]:
    """One program for all weights of one shape, in which each device makes its own shard.

    It hashes each element's index: `jax.random` is many times slower to compile and, on a CPU, to run.
    """

    def uniform(key: jax.Array, mean: jax.Array, spread: jax.Array) -> jax.Array:
        bits = key
        for index in jnp.indices(target.shape, jnp.uint32, sparse=True):
            bits = _scramble(_scramble(bits) + index)
        return (mean + spread * ((bits >> 8).astype(jnp.float32) / 2**23 - 1)).astype(target.dtype)

    return jax.jit(uniform, out_shardings=target.sharding)


def _scramble(bits: jax.Array) -> jax.Array:
    """The finaliser of MurmurHash3."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
