"""What each format of weights provides."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from pagejax.pallas_kernels.matmul.quantized.weight import QuantizedWeight

# By dotted name: a ShapeDtypeStruct with its sharding, or a QuantizedWeight of such.
Targets = dict[str, Any]
Forms = Mapping[str, QuantizedWeight]  # by dotted name, of ShapeDtypeStructs without shardings


class Loader(NamedTuple):
    load: Callable[[Targets, int], dict[str, Any]]  # any of the weights; also takes a seed
    dtype: str = "float32"  # of the stored weights, for a config.json that names none
    # The weights that are stored quantised. The target of each is that form, or a float to dequantise to.
    quantized: Forms = MappingProxyType({})
