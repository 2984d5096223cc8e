"""What each format of weights provides."""

from collections.abc import Callable
from typing import NamedTuple

import jax

Targets = dict[str, jax.ShapeDtypeStruct]  # by dotted name, each with its sharding


class Loader(NamedTuple):
    load: Callable[[Targets, int], dict[str, jax.Array]]  # also takes a seed
    dtype: str = "float32"  # of the stored weights, for a config.json that names none
