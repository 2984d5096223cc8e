"""Native FP8: blocks as DeepSeek and Qwen publish them, or a scale per tensor as Mistral and AutoFP8 do."""

import dataclasses

from pagejax.models.loading.quantized.format import Format, Layer, Scheme, Settings
from pagejax.models.loading.quantized.stored_weight import StoredWeight
from pagejax.models.loading.stored_tensor import Tensors


def read_format(settings: Settings) -> Format:
    settings.choice("fmt", ("e4m3",), "e4m3")
    settings.choice("scale_fmt", ("float", "ue8m0"), "float")  # ue8m0 only makes each scale a power of two
    settings.choice("expert_dtype", ("fp8",), "fp8")
    is_static = settings.choice("activation_scheme", ("dynamic", "static"), "dynamic") == "static"
    block = (None, None) if settings.get("weight_block_size") is None else settings.block("weight_block_size")
    scheme = Scheme(
        kind="fp8",
        group_shape=block,
        scale_dtype="F32",
        activations="fp8",
        activation_group=None if is_static else block[1],
        has_input_scale=is_static,
    )
    return Format(
        method="fp8",
        mark=r"\.weight_scale(_inv)?|(?<=_proj)_scale_inv",
        scheme=lambda names: scheme,
        decode=_decode,
        leaves_out=settings.unconverted("modules_to_not_convert", "ignored_layers"),
    )


def _decode(layer: Layer, scheme: Scheme) -> Tensors:
    """Despite its name, weight_scale_inv multiplies the values, as weight_scale does."""
    if layer.has("_scale_inv"):  # transformers' own tensor for all experts: [experts, out, in]
        weight, scales, input_scale, ndim = "", "_scale_inv", "_activation_scale", 3
    else:
        weight, ndim = ".weight", 2
        scales = ".weight_scale" if layer.has(".weight_scale") else ".weight_scale_inv"
        input_scale = next(filter(layer.has, (".activation_scale", ".act_scale")), ".input_scale")
    values = layer.pop(weight, ("F8_E4M3",), (None,) * ndim)
    packed = scheme.weight(
        values.shape,
        values=values,
        # Writers differ in the dtype of these few numbers, and the kernels need meet only one.
        scales=dataclasses.replace(layer.scales(scales, scheme.grid(values.shape)), dtype="F32"),
        input_scale=layer.input_scale(input_scale, values.shape[:-2]) if scheme.has_input_scale else None,
    )
    layer.discard(input_scale)  # with a dynamic scheme, each token is scaled as it comes
    return {layer.name + weight: StoredWeight.of(layer.name, packed)}
