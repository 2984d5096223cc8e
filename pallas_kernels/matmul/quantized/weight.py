"""The one form of a quantised weight, whatever file or scheme it came from."""

import dataclasses
from types import EllipsisType
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

Kind = Literal["fp8", "int8", "int4", "fp4"]

STORED_AS: dict[Kind, DTypeLike] = {
    "fp8": jnp.float8_e4m3fn,
    "int8": jnp.int8,
    "int4": jnp.uint8,
    "fp4": jnp.uint8,
}
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizedWeight:
    """Stands for a float weight, of which an element is `(value - zero point) * scale`.

    Experts lie on a leading axis. They too are stored [experts, out, in], though as floats they are
    [experts, in, out]. The arrays may be ShapeDtypeStructs.
    """

    values: jax.Array  # [..., out, in], or for 4 bits uint8 [..., out, in / 2]: see `pack`
    scales: jax.Array  # [..., groups of out, groups of in], in any float dtype, of either sign
    zero_points: jax.Array | None = None  # int8, shaped as the scales
    order: jax.Array | None = None  # int32 [..., in]: stored column j is the float weight's column order[j]
    input_scale: jax.Array | None = None  # float32 [...]; without one, `activations` are scaled as they come

    kind: Kind = dataclasses.field(metadata=_STATIC)
    # (out, in). The last group of an axis may be short.
    group_shape: tuple[int, int] = dataclasses.field(metadata=_STATIC)
    # What a 16-bit input may be rounded to, where the chip has such a product. A float32 input never is.
    activations: Literal["fp8", "int8"] | None = dataclasses.field(default=None, metadata=_STATIC)
    # How many inputs share a scale then. None is all of a token's.
    activation_group: int | None = dataclasses.field(default=None, metadata=_STATIC)
    dtype: np.dtype = dataclasses.field(default=np.dtype("float32"), metadata=_STATIC)  # of the float weight

    @property
    def ndim(self) -> int:
        return len(self.values.shape)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """[..., out, in], in elements."""
        return (*self.values.shape[:-1], self.values.shape[-1] * (2 if self.is_packed else 1))

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the float weight."""
        *experts, size_out, size_in = self.stored_shape
        return (*experts, size_in, size_out) if experts else (size_out, size_in)

    @property
    def is_packed(self) -> bool:
        return self.kind in ("int4", "fp4")

    def __len__(self) -> int:
        return self.values.shape[0]

    def __getitem__(self, index: EllipsisType) -> Self:
        """Only so that a module reads it as it does an array: `self.weight[...]`."""
        if index is not ...:
            raise TypeError("A QuantizedWeight cannot be indexed. Call its dequantize() first.")
        return self

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def regrouped(self, group_shape: tuple[int, int]) -> Self:
        """The same weight in groups that each lie within one of its own, or back in those that it had."""
        if group_shape == self.group_shape:
            return self

        def regroup(array: jax.Array) -> jax.Array:
            for axis in (-2, -1):
                starts = np.arange(0, self.stored_shape[axis], group_shape[axis])
                array = jnp.take(array, starts // self.group_shape[axis], axis=axis, mode="clip")
            return array

        scales, zero_points = jax.tree.map(regroup, (self.scales, self.zero_points))
        return self.replace(scales=scales, zero_points=zero_points, group_shape=group_shape)

    def dequantize(self, dtype: DTypeLike | None = None) -> jax.Array:
        """The float weight, of this `shape`. It is worked out in float32 and rounded once."""
        floats = self._floats().astype(dtype or self.dtype)
        return floats.mT if self.ndim == 3 else floats

    def take(self, indices: jax.Array) -> jax.Array:
        """`dequantize()[indices]`, reading only those rows or experts."""
        if self.ndim == 3:
            experts = jax.tree.map(lambda array: jnp.take(array, indices, axis=0, mode="clip"), self)
            return jnp.asarray(experts._floats().astype(self.dtype).mT)
        indices = jnp.clip(indices, 0, len(self) - 1)
        groups = indices // self.group_shape[0]
        rows = self.replace(
            values=self.values[indices],
            scales=self.scales[groups],
            zero_points=None if self.zero_points is None else self.zero_points[groups],
            group_shape=(1, self.group_shape[1]),
        )
        return rows._floats().astype(self.dtype)

    def _floats(self) -> jax.Array:
        """float32 [..., out, in]."""
        floats = unpack(self.values, self.kind).astype(jnp.float32)
        if self.zero_points is not None:
            floats -= spread(self.zero_points.astype(jnp.float32), self.group_shape, floats.shape)
        floats *= spread(self.scales.astype(jnp.float32), self.group_shape, floats.shape)
        if self.order is None:
            return floats
        return jnp.take_along_axis(floats, jnp.argsort(self.order)[..., None, :], axis=-1)


Weight = jax.Array | QuantizedWeight


def pack(codes: Any) -> Any:
    """uint8 [..., in / 2] from NumPy or JAX integers [..., in]: int4's -8 to 7, or the bits of an E2M1.

    An even column takes the low half of a byte, and the next one the high half. That is XLA's own int4.
    """
    nibbles = (codes & 15).astype(np.uint8)
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def unpack(values: jax.Array, kind: Kind) -> jax.Array:
    """The numbers [..., in] that stored values stand for: int8 for int4, and float32 for fp4."""
    if kind not in ("int4", "fp4"):
        return jnp.asarray(values)
    nibbles = (jnp.asarray(values)[..., None] >> np.array([0, 4], np.uint8) & 15).reshape(
        *values.shape[:-1], -1
    )
    if kind == "int4":
        return jnp.asarray(nibbles ^ 8, jnp.int8) - 8
    # Twice the magnitudes are 0, 1, 2, 3, 4, 6, 8, 12. Arithmetic fuses where a look-up would not.
    exponent, mantissa = nibbles >> 1 & 3, nibbles & 1
    doubled = jnp.where(exponent == 0, mantissa, (2 + mantissa) << exponent >> 1).astype(jnp.float32)
    return jnp.where(nibbles < 8, doubled, -doubled) / 2


def num_groups(shape: tuple[int, ...], group_shape: tuple[int, int]) -> tuple[int, ...]:
    """The shape of the scales of [..., out, in] elements."""
    return (*shape[:-2], -(-shape[-2] // group_shape[0]), -(-shape[-1] // group_shape[1]))


def spread(per_group: jax.Array, repeats: tuple[int, int], shape: tuple[int, ...]) -> jax.Array:
    """Repeats along the last two axes, and cuts them off at those of `shape`."""
    rows, columns = (min(count, size) for count, size in zip(repeats, shape[-2:], strict=True))
    *leading, height, width = per_group.shape
    blocks = jnp.broadcast_to(per_group[..., :, None, :, None], (*leading, height, rows, width, columns))
    return blocks.reshape(*leading, height * rows, width * columns)[..., : shape[-2], : shape[-1]]
