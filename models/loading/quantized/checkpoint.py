"""Applies a format to a checkpoint's tensors or, without any, to a model's shapes."""

import logging
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from jax.typing import DTypeLike

from pagejax.models.config import DecoderConfig
from pagejax.models.loading.loader import Forms
from pagejax.models.loading.quantized.format import Format, Layer, Names
from pagejax.models.loading.stored_tensor import FLOAT_DTYPES, Tensors
from pagejax.models.loading.tensor_names import TensorNames

# What was calibrated for a rounded KV cache or attention. Our 8-bit caches scale each token as it comes.
_ATTENTION_SCALES = re.compile(r"\.(q|k|v|kv|prob|output|kv_cache)_(scale|zero_point)$")
_MULTIMODAL_PREFIXES = ("model.language_model.", "language_model.model.")

_logger = logging.getLogger(__name__)


def decoded(stored: Tensors, format: Format, names: TensorNames, folder: Path) -> Tensors:
    """The tensors that the float checkpoint would have. Those of a quantised layer are StoredWeights."""
    tensors = {name: tensor for name, tensor in stored.items() if not _ATTENTION_SCALES.search(name)}
    if len(tensors) < len(stored):
        _logger.info(
            "Not using %s and its like. kv_cache_dtype='fp8' rounds the cache, with a scale for each token.",
            min(stored.keys() - tensors.keys()),
        )
    elif are_floats(stored):
        _logger.warning("%s is said to be quantised by %s, but holds only floats.", folder, format.method)
    mark = re.compile(rf"(?:{format.mark})$")
    for layer in dict.fromkeys(name[: found.start()] for name in stored if (found := mark.search(name))):
        tensors |= _decode(Layer(layer, tensors), format, names)
    return tensors


def check_scaled(tensors: Tensors, format: Format | None, folder: Path) -> None:
    """Integers and 8-bit floats that no format has taken mean nothing once cast."""
    for name, tensor in tensors.items():
        if tensor.dtype not in FLOAT_DTYPES:
            cause = (
                "config.json has no quantization_config to say how it is quantised"
                if format is None
                else f"it has none of the scales that {format.method} would give it"
            )
            raise ValueError(f"In {folder}, {name} is {tensor.dtype}, but {cause}. Download the model again.")


def are_floats(tensors: Tensors) -> bool:
    return all(tensor.dtype in FLOAT_DTYPES for tensor in tensors.values())


def _decode(layer: Layer, format: Format, names: TensorNames) -> Tensors:
    if (scheme := format.scheme(_spellings(layer.name))) is None:
        raise layer.fault("", "is quantised, but the quantization_config has no scheme for it")
    tensors = format.decode(layer, scheme)
    if ".experts." in layer.name:
        return tensors
    # GPT-2's floats lie as [in, out], and packers turn them.
    return {name: x.transposed() if names.is_transposed(name) else x for name, x in tensors.items()}


def without_zero_biases(tensors: Tensors, wanted: Collection[str]) -> Tensors:
    """AutoGPTQ gives each layer a bias, of zeros where the model has none."""
    return {
        name: tensor
        for name, tensor in tensors.items()
        if name in wanted or not name.endswith(".bias") or tensor.whole().any()
    }


def planned_forms(
    format: Format,
    shapes: Mapping[str, tuple[int, ...]],  # of the weights that the model can hold quantised
    names: TensorNames,
    config: DecoderConfig,
    dtype: DTypeLike,  # of the checkpoint's floats
) -> Forms:
    """What files with this quantization_config would give."""
    forms = {}
    for name, shape in shapes.items():
        layer = name.removesuffix(".weight")
        stored = names.stored_names(layer, config)
        stored += names.stored_names(layer.replace(".experts.", ".experts.0."), config)
        spellings = (
            stored if layer == "lm_head" else [x for own in stored for x in _spellings(f"model.{own}")]
        )
        if not format.leaves_out(spellings) and (scheme := format.scheme(spellings)):
            forms[name] = scheme.form(shape if len(shape) == 2 else (shape[0], shape[2], shape[1]), dtype)
    return forms


def _spellings(layer: str) -> Names:
    """A model with a vision tower has its text layers further down, and transformers renames those."""
    if layer.endswith(".lm_head"):
        return [layer, "lm_head"]
    for prefix in (*_MULTIMODAL_PREFIXES, "model."):
        if layer.startswith(prefix):
            return [other + layer.removeprefix(prefix) for other in ("model.", *_MULTIMODAL_PREFIXES)]
    return [layer]
