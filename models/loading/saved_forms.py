"""How format version 2 stores a quantised weight: its arrays by name, and the rest in pagejax.json."""

from pathlib import Path
from typing import Any, get_args

import jax.numpy as jnp

from pagejax.models.loading.loader import Forms
from pagejax.models.loading.manifest import MANIFEST, damaged, read_manifest
from pagejax.pallas_kernels.matmul.quantized.quantize import abstract_weight
from pagejax.pallas_kernels.matmul.quantized.weight import Kind, QuantizedWeight

_OPTIONAL = ("zero_points", "order", "input_scale")


def arrays_of(weights: dict[str, Any]) -> dict[str, Any]:
    """By dotted name. Those of a quantised weight stand below its own, as in "lm_head.weight.scales"."""
    arrays: dict[str, Any] = {}
    for name, weight in weights.items():
        if isinstance(weight, QuantizedWeight):
            arrays |= {f"{name}.{field}": getattr(weight, field) for field in _fields(weight)}
        else:
            arrays[name] = weight
    return arrays


def weights_of(arrays: dict[str, Any], like: dict[str, Any]) -> dict[str, Any]:
    """Undoes `arrays_of(like)`."""
    return {
        name: weight.replace(**{field: arrays[f"{name}.{field}"] for field in _fields(weight)})
        if isinstance(weight, QuantizedWeight)
        else arrays[name]
        for name, weight in like.items()
    }


def _fields(weight: QuantizedWeight) -> list[str]:
    return ["values", "scales", *(field for field in _OPTIONAL if getattr(weight, field) is not None)]


def describe(forms: Forms) -> dict[str, Any]:
    """The manifest's table of quantised weights."""
    return {
        name: {
            "kind": form.kind,
            "group_shape": list(form.group_shape),
            "scale_dtype": form.scales.dtype.name,
            "activations": form.activations,
            "activation_group": form.activation_group,
            **{field: getattr(form, field) is not None for field in _OPTIONAL},
        }
        for name, form in forms.items()
    }


def read_forms(folder: Path, shapes: dict[str, tuple[int, ...]]) -> Forms:
    """Of the quantised weights, if this is a saved checkpoint. `shapes` are those of the floats."""
    if not (folder / MANIFEST).exists() or (manifest := read_manifest(folder))["format_version"] == 1:
        return {}
    if not isinstance(table := manifest.get("quantized"), dict):
        raise damaged(folder, f"{MANIFEST} has no table of quantized weights")
    forms = {}
    for name, entry in table.items():
        try:
            forms[name] = _form(shapes[name], **entry)
        except (KeyError, TypeError, ValueError, IndexError):
            raise damaged(folder, f"{MANIFEST}'s entry for {name} fits no weight of config.json") from None
    return forms


def _form(
    shape: tuple[int, ...],
    kind: Kind,
    group_shape: list[int],
    scale_dtype: str,
    activations: str | None,
    activation_group: int | None,
    **optional: bool,
) -> QuantizedWeight:
    rows, columns = group_shape
    is_valid = (
        kind in get_args(Kind)
        and activations in (None, "fp8", "int8")
        and all(type(size) is int and size > 0 for size in (rows, columns, activation_group or 1))
        and optional.keys() == set(_OPTIONAL)
    )
    if not is_valid:
        raise ValueError
    static: Any = {"activations": activations, "activation_group": activation_group}
    return abstract_weight(shape, kind, (rows, columns), jnp.dtype(scale_dtype), **optional, **static)
