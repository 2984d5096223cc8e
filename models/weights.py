"""Where weights come from. Each loader fills a flat dictionary of shapes, dtypes and shardings."""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from pagejax.models.causal_lm import CausalLM, check_shapes, variables
from pagejax.models.decoder import Decoder
from pagejax.models.safetensors_files import open_tensors
from pagejax.models.tensor_names import decoder_tensors

Targets = dict[str, jax.ShapeDtypeStruct]
Loader = Callable[[Targets, int], dict[str, jax.Array]]  # also takes a seed


def safetensors_loader(folder: Path, module: CausalLM) -> Loader:
    """Checks the files' headers against the module now, and reads the values when called."""
    tensors = open_tensors(folder)
    if isinstance(module, Decoder):
        tensors = decoder_tensors(tensors, module.config)
    for name, tensor in tensors.items():
        if tensor.dtype not in ("F64", "F32", "F16", "BF16"):
            raise ValueError(
                f"In {folder}, {name} is {tensor.dtype}: pre-quantised checkpoints are not supported. "
                "Use the model's bfloat16, float16 or float32 release."
            )
    check_shapes(
        {name: tensor.shape for name, tensor in tensors.items()},
        {name: variable.get_value().shape for name, variable in variables(module).items()},
        f"The checkpoint in {folder}",
    )
    return lambda targets, seed: {name: tensors[name].load(target) for name, target in targets.items()}


def load_dummy(targets: Targets, seed: int) -> dict[str, jax.Array]:
    """Random weights that keep activations near 1. They depend on the seed and the name, not on the mesh."""
    arrays = {}
    for name, target in targets.items():
        if len(target.shape) < 2:
            mean, spread = (0.0 if name.endswith("bias") else 1.0), 0.1
        else:
            fan_in = target.shape[0 if name.endswith("kernel") else -1]  # Flax's own layers are [in, out]
            mean, spread = 0.0, (3 / fan_in) ** 0.5
        key_data = np.array([seed % 2**32, zlib.crc32(name.encode())], np.uint32)
        arrays[name] = _uniform(target)(key_data, mean, spread)
    return arrays


@functools.lru_cache(maxsize=64)
def _uniform(target: jax.ShapeDtypeStruct) -> Callable[[np.ndarray, float, float], jax.Array]:
    """One program for all weights of one shape, in which each device makes its own shard."""

    def uniform(key_data: jax.Array, mean: jax.Array, spread: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
        return (mean + spread * jax.random.uniform(key, target.shape, jnp.float32, -1, 1)).astype(
            target.dtype
        )

    return jax.jit(uniform, out_shardings=target.sharding)
