"""GPTQ, as AutoGPTQ, GPTQModel and optimum write it."""

import functools

import numpy as np

from pagejax.models.loading.quantized import words
from pagejax.models.loading.quantized.format import Format, Layer, Names, Scheme, Settings, is_embedding
from pagejax.models.loading.stored_tensor import Index, StoredTensor, Tensors


def read_format(settings: Settings) -> Format:
    if settings.flag("is_marlin_format"):
        raise settings.invalid("is_marlin_format", "false: Marlin's layout is not read")
    field = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    version = settings.choice(field, ("gptq", "gptq_v2"), "gptq")
    settings.choice("pack_dtype", ("int32",), "int32")
    for name in ("adapter", "rotation"):
        if settings.get(name):
            raise settings.invalid(name, "null: nothing else is supported")
    default, dynamic, overrides = _scheme(settings), settings.inner("dynamic"), []
    for key in dynamic.values:
        pattern = settings.pattern("dynamic", key[2:] if key.startswith(("+:", "-:")) else key)
        changes = dynamic.inner(key)
        merged = Settings({**settings.values, **changes.values}, changes.place)
        overrides.append((pattern, None if key.startswith("-:") else _scheme(merged)))
    steps = settings.get("modules_in_block_to_quantize") or []
    if not isinstance(steps, list):
        raise settings.invalid("modules_in_block_to_quantize", "lists of names")
    listed = tuple(f".{name}" for step in steps for name in (step if isinstance(step, list) else [step]))
    has_head = settings.flag("lm_head")

    def scheme(names: Names) -> Scheme | None:
        return next((found for pattern, found in overrides if any(map(pattern.match, names))), default)

    def leaves_out(names: Names) -> bool:
        if "lm_head" in names:
            return not has_head
        return is_embedding(names) or (bool(listed) and not any(name.endswith(listed) for name in names))

    decode = functools.partial(_decode, is_version_1=version == "gptq")
    return Format(
        method="gptq", mark=r"\.q(weight|zeros)", scheme=scheme, decode=decode, leaves_out=leaves_out
    )


def _scheme(settings: Settings) -> Scheme:
    size = settings.group_size(128)
    return Scheme(
        kind="int4" if settings.choice("bits", (4, 8)) == 4 else "int8",
        group_shape=(1, size),
        scale_dtype="F16",
        has_zero_points=not settings.flag("sym"),
        is_reordered=settings.flag("desc_act") and not settings.flag("static_groups") and size is not None,
    )


def _decode(layer: Layer, scheme: Scheme, *, is_version_1: bool) -> Tensors:
    """qweight is [in / per word, out], scales [groups, out] and qzeros [groups, out / per word]."""
    bits, per_word = words.bits_of(scheme), words.per_word(scheme)
    packed = layer.pop(".qweight", ("I32",), (None, None)).transposed()
    shape = (packed.shape[0], packed.shape[1] * per_word)
    size_out, groups = scheme.grid(shape)
    scales = layer.scales(".scales", (groups, size_out)).transposed()
    # Version 1 stores each zero point less one. GPTQModel subtracts from whole words, so a zero borrows.
    ones = np.uint32((2**32 - 1) // (2**bits - 1) * is_version_1)
    zeros = layer.pop(".qzeros", ("I32",), (groups, -(-size_out // per_word)))
    zeros = words.expanded(zeros, per_word, "I8", lambda block: words.signed(block + ones, bits))
    zeros = zeros.take(range(size_out), axis=1).transposed()

    def read_scales_of_symmetric(index: Index) -> np.ndarray:
        if zeros.read(index).any():
            version = "gptq" if is_version_1 else "gptq_v2"
            raise layer.fault(".qzeros", f"is not symmetric in the format {version!r}, though sym is true")
        return scales.read(index)

    order = words.order_of(layer, ".g_idx", scheme, shape)
    arrays = {"scales": scales, "zero_points": zeros}
    if not scheme.has_zero_points:
        arrays = {"scales": StoredTensor(scales.shape, scales.dtype, read_scales_of_symmetric)}
    return layer.weight(
        scheme.weight(shape, values=words.values_of(packed, scheme, order), order=order, **arrays)
    )
