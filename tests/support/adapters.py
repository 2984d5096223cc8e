"""Adapters that change a model's answers, as trained ones do."""

import zlib

import jax
import numpy as np
from flax import nnx

from pagejax.models import add_lora, with_lora


def with_random_lora(model, seed=0, rank=4, **options):
    def trained(path, factor):
        random = np.random.RandomState([seed, zlib.crc32(jax.tree_util.keystr(path).encode())])
        values = 0.5 * random.standard_normal(factor.shape) / np.sqrt(len(factor))
        return jax.device_put(values.astype(np.float32), factor.sharding)

    adapter = nnx.state(add_lora(model, rank, **options), nnx.LoRAParam)
    return with_lora(model, jax.tree.map_with_path(trained, adapter))
