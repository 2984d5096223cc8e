"""compressed-tensors, as llm-compressor writes it: FP8, W8A8, W8A16 and W4A16."""

import dataclasses
import functools
from collections.abc import Callable

from pagejax.models.loading.quantized import words
from pagejax.models.loading.quantized.format import Format, Layer, Names, Scheme, Settings, is_embedding
from pagejax.models.loading.stored_tensor import Tensors
from pagejax.pallas_kernels.matmul.quantized.weight import Kind

_LAYOUTS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")
_CLASSES = ("Linear", "Embedding")


def read_format(settings: Settings) -> Format:
    sparsity = settings.inner("sparsity_config")
    sparsity.choice("format", ("dense",), "dense")  # "dense" is only a remark on how many weights are zero
    if settings.inner("transform_config").get("config_groups"):
        raise settings.invalid(
            "transform_config", "none: rotations such as SpinQuant and QuIP are not applied"
        )
    if settings.get("moe_sparsity_config"):
        raise settings.invalid("moe_sparsity_config", "null: nothing else is supported")
    if "config_groups" not in settings.values and settings.get("quantization_config"):  # its earliest form
        settings = settings.inner("quantization_config")
    groups = settings.inner("config_groups")
    schemes: dict[str, Scheme] = {}
    for group in map(groups.inner, groups.values):
        if group.get("weights"):  # the others are about attention's inputs
            layout = group if group.get("format") else settings
            layout.choice("format", _LAYOUTS)
            if (found := _scheme(group)).kind == "int4":
                layout.choice("format", ("pack-quantized",))
            schemes |= dict.fromkeys(group.names("targets"), found)
    # As in the library, a layer's own name comes first, then a pattern, and then its class.
    ranked = sorted(schemes, key=lambda target: (target in _CLASSES, target.startswith("re:"), target))
    targets = [(_matcher(settings, "targets", [target]), schemes[target]) for target in ranked]
    is_ignored = _matcher(settings, "ignore", settings.names("ignore"))

    # Targets may be spelled as in the writer's own version of the model. With one scheme that is harmless.
    only = targets[0][1] if len(set(schemes.values())) == 1 else None
    return Format(
        method="compressed-tensors",
        mark=r"\.weight_(packed|scale)",
        scheme=lambda names: next((scheme for matches, scheme in targets if matches(names)), only),
        decode=_decode,
        leaves_out=lambda names: is_ignored(names) or not any(matches(names) for matches, _ in targets),
    )


def _matcher(settings: Settings, field: str, entries: list[str]) -> Callable[[Names], bool]:
    exact = set(entries)
    patterns = [settings.pattern(field, entry[3:]) for entry in entries if entry.startswith("re:")]

    def matches(names: Names) -> bool:
        its_class = "Embedding" if is_embedding(names) else "Linear"
        return not exact.isdisjoint((*names, its_class)) or any(p.match(n) for p in patterns for n in names)

    return matches


def _scheme(group: Settings) -> Scheme:
    weights, inputs = group.inner("weights"), group.inner("input_activations")
    kind = _kind(weights)
    weights.choice("dynamic", (False,), False)
    if kind == "fp8":
        weights.choice("symmetric", (True,), True)
    size = weights.group_size(-1)
    implied = "group" if size else "channel" if weights.get("group_size") else "tensor"
    strategy = weights.choice("strategy", ("tensor", "channel", "group", "block"), implied)
    if strategy == "group" and size is None:
        raise weights.invalid("group_size", "a size, since the strategy is group")
    group_shape = {"tensor": (None, None), "channel": (1, None), "group": (1, size)}.get(strategy)
    order = weights.choice("actorder", (False, "weight", "static", True, "group", "dynamic"), False)
    scheme = Scheme(
        kind=kind,
        group_shape=group_shape or weights.block("block_structure"),
        has_zero_points=not weights.choice("symmetric", (True, False), True),
        is_reordered=order in (True, "group", "dynamic") and strategy == "group",
    )
    if not inputs.values:
        return scheme
    if kind not in ("fp8", "int8") or _kind(inputs) != kind:
        raise group.invalid(
            "input_activations", "null, or the weights' own 8-bit type: W4A8 is not supported"
        )
    is_dynamic = inputs.choice("dynamic", (False, True), False)
    strategy = inputs.choice(
        "strategy", ("tensor", "token", "group") if is_dynamic else ("tensor",), "tensor"
    )
    if not inputs.choice("symmetric", (True, False), True):  # no product takes those, so they stay unrounded
        return scheme
    return dataclasses.replace(
        scheme,
        activations=kind,
        activation_group=inputs.size("group_size") if strategy == "group" else None,
        has_input_scale=not is_dynamic,
    )


def _kind(numbers: Settings) -> Kind:
    if numbers.choice("type", ("int", "float"), "int") == "int":
        return "int4" if numbers.choice("num_bits", (4, 8), 8) == 4 else "int8"
    if numbers.values.get("num_bits", 8) != 8:
        raise numbers.invalid("num_bits", "8 for floats: NVFP4 and its kin are not supported")
    return "fp8"


def _decode(layer: Layer, scheme: Scheme) -> Tensors:
    order = None
    if scheme.kind == "int4" or (scheme.kind == "int8" and layer.has(".weight_packed")):
        packed = layer.pop(".weight_packed", ("I32",), (None, None))
        shape = (packed.shape[0], packed.shape[1] * words.per_word(scheme))
        order = words.order_of(layer, ".weight_g_idx", scheme, shape)
        values = words.values_of(packed, scheme, order)
    else:
        values = layer.pop(".weight", ("F8_E4M3" if scheme.kind == "fp8" else "I8",), (None, None))
        shape = (values.shape[0], values.shape[1])
        if words.order_of(layer, ".weight_g_idx", scheme, shape):
            raise layer.fault(".weight_g_idx", "reorders a weight that is not packed, which is not supported")
    grid, zero_points = scheme.grid(shape), None
    if layer.has(".weight_zero_point") and not scheme.has_zero_points:  # early versions wrote zeros
        if layer.tensors[f"{layer.name}.weight_zero_point"].whole().astype(float).any():
            raise layer.fault(".weight_zero_point", "is not zero, though symmetric is true")
    elif layer.has(".weight_zero_point") and layer.tensors[f"{layer.name}.weight_zero_point"].dtype == "I32":
        count, decode = words.per_word(scheme), functools.partial(words.signed, bits=words.bits_of(scheme))
        stored = layer.pop(".weight_zero_point", ("I32",), (-(-grid[0] // count), grid[1]))  # packed down
        zero_points = words.expanded(stored.transposed(), count, "I8", decode).transposed()
        zero_points = zero_points.take(range(grid[0]), axis=0)
    elif scheme.has_zero_points:
        zero_points = layer.pop(".weight_zero_point", ("I8",), grid)
    weight = scheme.weight(
        shape,
        values=values,
        scales=layer.scales(".weight_scale", grid),
        zero_points=zero_points,
        order=order,
        input_scale=layer.input_scale(".input_scale", ()) if scheme.has_input_scale else None,
    )
    layer.discard(".weight_shape", ".weight_zero_point", ".input_scale", ".input_zero_point")
    return layer.weight(weight)
