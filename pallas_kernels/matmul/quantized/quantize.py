"""From a float weight to a quantised one, without data: each value is the nearest under its scale."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pagejax.pallas_kernels.matmul.quantized.weight import (
    STORED_AS,
    Kind,
    QuantizedWeight,
    num_groups,
    pack,
    spread,
)

SCHEMES: tuple[Kind, ...] = ("fp8", "int8", "int4")

_RANGE = {"fp8": (-448, 448), "int8": (-127, 127), "int4": (-8, 7), "fp4": (-6, 6)}
_FP4_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
# What a group's largest element may be scaled to. In int4 it gets the side of -8, whatever its sign.
_TOPS = {"fp8": np.arange(448, 224, -16.0), "int4": -np.arange(7, 9, 0.25)}
_WIDE = 4096  # inputs. Models this wide lose less to large groups, and GPUs multiply those faster.


def abstract_weight(
    shape: tuple[int, ...],  # of the float weight
    kind: Kind,
    group_shape: tuple[int, int],
    scale_dtype: DTypeLike,
    *,
    zero_points: bool = False,
    order: bool = False,
    input_scale: bool = False,
    **static: Any,
) -> QuantizedWeight:
    """A QuantizedWeight of ShapeDtypeStructs."""
    *experts, size_out, size_in = shape if len(shape) == 2 else (shape[0], shape[2], shape[1])
    groups = num_groups((*experts, size_out, size_in), group_shape)
    struct: Any = jax.ShapeDtypeStruct
    return QuantizedWeight(
        values=struct((*experts, size_out, size_in // 2 if "4" in kind else size_in), STORED_AS[kind]),
        scales=struct(groups, scale_dtype),
        zero_points=struct(groups, jnp.int8) if zero_points else None,
        order=struct((*experts, size_in), jnp.int32) if order else None,
        input_scale=struct(tuple(experts), jnp.float32) if input_scale else None,
        kind=kind,
        group_shape=group_shape,
        **static,
    )


def form_like(weight: QuantizedWeight, shape: tuple[int, ...]) -> QuantizedWeight:
    """What this weight's scheme makes of a float weight of that shape."""
    has = {name: getattr(weight, name) is not None for name in ("zero_points", "order", "input_scale")}
    form = abstract_weight(shape, weight.kind, weight.group_shape, weight.scales.dtype, **has)
    return weight.replace(**{name: getattr(form, name) for name in ("values", "scales", *has)})


def form_of(scheme: str, shape: tuple[int, ...]) -> QuantizedWeight:
    """What a scheme makes of a float weight of this shape."""
    size_in = shape[1]
    match scheme:
        case "fp8":
            return abstract_weight(shape, "fp8", (1, size_in), jnp.float32, activations="fp8")
        case "int8":
            return abstract_weight(shape, "int8", (1, size_in), jnp.float32)
        case "int4":
            if size_in % 2:
                raise ValueError(f"int4 packs inputs in pairs, so it cannot hold a weight with {size_in}.")
            group = 128 if size_in >= _WIDE and size_in % 128 == 0 else 32
            return abstract_weight(shape, "int4", (1, group), jnp.bfloat16)
    raise ValueError(f"A scheme is one of {', '.join(SCHEMES)}, not {scheme!r}.")


def quantize(weight: jax.Array, scheme: str | QuantizedWeight) -> QuantizedWeight:
    """Rounds [out, in] or [experts, in, out] by one of `SCHEMES`, or to the form of another weight.

    An order or a static input scale is the fruit of calibration, so it is taken over from that weight.
    """
    form = form_of(scheme, weight.shape) if isinstance(scheme, str) else scheme
    floats = jnp.asarray(weight).mT if weight.ndim == 3 else jnp.asarray(weight)
    if form.order is not None:
        floats = jnp.take_along_axis(floats, form.order[..., None, :], axis=-1)
    scales, zero_points = _fit(_by_group(floats, form.group_shape), form)
    offsets = 0 if zero_points is None else spread(zero_points, form.group_shape, floats.shape)
    scaled = floats / spread(_nonzero(scales), form.group_shape, floats.shape) + offsets
    return form.replace(
        values=_encode(scaled, form.kind),
        scales=scales,
        zero_points=None if zero_points is None else zero_points.astype(jnp.int8),
        dtype=jnp.dtype(weight.dtype) if isinstance(scheme, str) else form.dtype,
    )


def _by_group(floats: jax.Array, group_shape: tuple[int, int]) -> jax.Array:
    """[..., groups of out, groups of in, elements]. Zeros fill the short groups, and change no scale."""
    *experts, height, width = num_groups(floats.shape, group_shape)
    rows, columns = (min(group, size) for group, size in zip(group_shape, floats.shape[-2:], strict=True))
    padding = (0, height * rows - floats.shape[-2]), (0, width * columns - floats.shape[-1])
    blocks = jnp.pad(floats, [*((0, 0) for _ in experts), *padding])
    blocks = blocks.reshape(*experts, height, rows, width, columns)
    return blocks.swapaxes(-2, -3).reshape(*experts, height, width, -1)


def _fit(groups: jax.Array, form: QuantizedWeight) -> tuple[jax.Array, jax.Array | None]:
    """The scales as they are stored, and the zero points."""
    least, most = _RANGE[form.kind]
    low, high = jnp.minimum(groups.min(axis=-1), 0), jnp.maximum(groups.max(axis=-1), 0)
    # A CPU's maximum of many may pass over a NaN, which would hide that a trainer has diverged.
    high = jnp.where(jnp.isnan(groups).any(axis=-1), jnp.nan, high)
    low, high = low.astype(jnp.float32), high.astype(jnp.float32)
    if form.zero_points is not None:
        scales = ((high - low) / (most - least)).astype(form.scales.dtype)
        return scales, jnp.clip(jnp.round(least - low / _nonzero(scales)), least, most)
    largest = jnp.maximum(high, -low)
    if form.scales.dtype == jnp.float8_e8m0fnu:
        exponents = jnp.ceil(jnp.log2(jnp.maximum(largest / most, 2.0**-126))).astype(jnp.int32)
        return jnp.ldexp(1.0, exponents).astype(form.scales.dtype), None
    if form.kind == "int4":
        return _best_scales(groups, jnp.where(high <= -low, low, high), form), None
    if form.kind == "fp8" and form.group_shape[0] == 1:  # in a larger group, all scales are as good
        return _best_scales(groups, largest, form), None
    return (largest / most).astype(form.scales.dtype), None


def _best_scales(groups: jax.Array, largest: jax.Array, form: QuantizedWeight) -> jax.Array:
    """Those of the least squared error. Each of `_TOPS` is a pass of its own, to bound the memory."""

    def attempt(best: tuple[jax.Array, jax.Array], top: jax.Array) -> tuple[Any, None]:
        scales = (largest / top).astype(form.scales.dtype)
        scaled = groups * (1 / _nonzero(scales))[..., None]
        if form.kind == "fp8":  # as the cast rounds all but the tiniest, and far faster on a CPU
            nearest = lax.reduce_precision(scaled, exponent_bits=8, mantissa_bits=3)
        else:
            nearest = jnp.clip(jnp.round(scaled), *_RANGE[form.kind])
        errors = jnp.square(nearest - scaled).sum(axis=-1) * jnp.square(scales / _nonzero(largest))
        is_worse = errors >= best[1]  # a NaN is not, so that it reaches the scale
        return (jnp.where(is_worse, best[0], scales), jnp.where(is_worse, best[1], errors)), None

    first = jnp.zeros_like(largest, form.scales.dtype), jnp.full_like(largest, jnp.inf)
    return jnp.asarray(lax.scan(attempt, first, jnp.float32(_TOPS[form.kind]))[0][0])


def _nonzero(scales: jax.Array) -> jax.Array:
    scales = scales.astype(jnp.float32)
    return jnp.where(scales == 0, 1, scales)


def _encode(scaled: jax.Array, kind: Kind) -> jax.Array:
    scaled = jnp.clip(scaled, *_RANGE[kind])
    if kind == "fp8":
        return scaled.astype(STORED_AS[kind])
    if kind == "fp4":
        return jnp.asarray(pack(sum(abs(scaled) > edge for edge in _FP4_MIDPOINTS) + 8 * (scaled < 0)))
    codes = jnp.round(scaled).astype(jnp.int8)
    return jnp.asarray(pack(codes)) if kind == "int4" else codes
