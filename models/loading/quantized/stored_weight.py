"""A quantised matrix on disk, which stays packed while a family transposes, cuts and stacks it."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pagejax.models.loading.stored_tensor import NUMPY_DTYPES, Index, StoredTensor
from pagejax.pallas_kernels.matmul.quantized.weight import QuantizedWeight


@dataclasses.dataclass(frozen=True)
class StoredWeight(StoredTensor):
    """Has the shape of the float tensor that it stands for, and `read` gives those floats."""

    layer: str  # as the file names it
    packed: Any  # a QuantizedWeight of StoredTensors
    is_transposed: bool  # seen as [..., in, out]

    @staticmethod
    def of(layer: str, packed: Any, is_transposed: bool = False) -> "StoredWeight":
        floats = StoredTensor(packed.stored_shape, "F32", functools.partial(_dequantized, packed))
        floats = floats.transposed() if is_transposed else floats
        return StoredWeight(floats.shape, floats.dtype, floats.read, layer, packed, is_transposed)

    def transposed(self) -> "StoredWeight":
        return StoredWeight.of(self.layer, self.packed, not self.is_transposed)

    def take(self, indices: Sequence[int] | np.ndarray, axis: int) -> StoredTensor:
        if axis != len(self.shape) - (1 if self.is_transposed else 2):
            return super().take(indices, axis)
        return StoredWeight.of(self.layer, _outputs(self.packed, np.asarray(indices)), self.is_transposed)

    def _stack(self, tensors: Sequence[StoredTensor]) -> StoredTensor:
        forms = [other.packed if isinstance(other, StoredWeight) else None for other in tensors]
        if len({jax.tree.map(lambda leaf: leaf.dtype, form) for form in forms}) > 1:
            raise ValueError(
                f"In the checkpoint, {self.layer} and another expert of its layer are not quantised alike. "
                "pagejax needs one scheme for all of them."
            )
        packed = jax.tree.map(lambda *leaves: StoredTensor.stack(leaves), *forms)
        return StoredWeight.of(self.layer, packed, self.is_transposed)

    @property
    def form(self) -> QuantizedWeight | None:
        """Its shapes on the device, if it lies as the products take it: [out, in] or [experts, in, out]."""
        if self.is_transposed != (len(self.shape) == 3):
            return None
        form: QuantizedWeight = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, NUMPY_DTYPES[leaf.dtype]), self.packed
        )
        return form

    def load(self, target: Any) -> Any:
        """Packed, or dequantised for a layer that has a float target."""
        if not isinstance(target, QuantizedWeight):
            return super().load(target)
        return jax.tree.map(
            lambda leaf, stored: stored.load(leaf), target, self.packed.replace(dtype=target.dtype)
        )


def _outputs(packed: Any, rows: np.ndarray) -> Any:
    """These rows. Where they cut through the blocks, the blocks become as much lower as that takes."""
    axis, (height, width) = packed.ndim - 2, packed.group_shape
    groups = rows // height
    is_one_group = height > 1 and height >= packed.stored_shape[axis]
    height = len(rows) if is_one_group else math.gcd(height, *(np.flatnonzero(np.diff(groups)) + 1).tolist())
    scales, zeros = jax.tree.map(
        lambda x: x.take(groups[::height], axis), (packed.scales, packed.zero_points)
    )
    values = packed.values.take(rows, axis)
    return packed.replace(values=values, scales=scales, zero_points=zeros, group_shape=(height, width))


def _dequantized(packed: Any, index: Index) -> np.ndarray:
    *experts, rows, columns = index
    packed = _outputs(packed, np.arange(rows.start, rows.stop))
    if experts:
        packed = jax.tree.map(lambda leaf: leaf.take(range(experts[0].start, experts[0].stop), 0), packed)
    with jax.set_mesh(None):  # the caller's may be active
        floats = np.asarray(_dequantize(jax.tree.map(StoredTensor.whole, packed)))
    return (floats.mT if experts else floats)[..., columns]


_dequantize = jax.jit(QuantizedWeight.dequantize)
