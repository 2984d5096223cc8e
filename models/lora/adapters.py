"""Adapters on a module, for training.

model = add_lora(load_model(name), rank=16)
adapter = nnx.state(model, nnx.LoRAParam)  # a pytree for optax, and all that the engine needs
grads = jax.grad(lambda adapter: loss(with_lora(model, adapter)))(adapter)
"""

import math
import numbers
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from pagejax.models.causal_lm import CausalLM
from pagejax.models.layers.dense import Linear
from pagejax.pallas_kernels.matmul.quantized.weight import QuantizedWeight

Model = TypeVar("Model", bound=CausalLM)
Adapter = nnx.State[Any, Any] | nnx.Module
"""`nnx.state(model, nnx.LoRAParam)`, or a module that holds those."""

ALL_LINEAR = "all-linear"
ONLY_PROJECTIONS = (
    "Adapters go on the projections of attention and of dense MLPs, and not on embeddings, the head, "
    "routers, routed experts or kv_b_proj."
)
_FACTOR = re.compile(r"(.+?)(\.lora)?\.lora_([ab])")


class Factors(NamedTuple):
    """What an adapter adds to one layer's output: `x @ a @ b * scale`."""

    a: Any  # [in, rank]
    b: Any  # [rank, out]
    alpha: float
    use_rslora: bool = False

    @property
    def rank(self) -> int:
        return int(self.a.shape[1])

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.use_rslora else self.rank)


Layers = dict[str, Factors]  # by the layer's dotted name


class LowRank(nnx.Module):
    """The scale is metadata of `lora_b`, so that the state alone is a whole adapter."""

    def __init__(self, factors: Factors, axes: Sequence[str | None]) -> None:
        self.lora_a = nnx.LoRAParam(factors.a, logical_axes=(axes[1], None))
        self.lora_b = nnx.LoRAParam(
            factors.b, logical_axes=(None, axes[0]), alpha=factors.alpha, use_rslora=factors.use_rslora
        )

    def __call__(self, x: jax.Array, y: jax.Array, layout: object) -> jax.Array:
        own = _factors(self.lora_a, self.lora_b)
        # Rounded to the model's dtype as the engine rounds them, so that it samples what is trained.
        return jnp.add(y, x @ own.a.astype(x.dtype) @ (own.b * own.scale).astype(x.dtype))


def add_lora(
    model: Model,
    rank: int = 8,
    alpha: float | None = None,
    *,
    target_modules: str | Sequence[str] = ALL_LINEAR,
    rank_pattern: Mapping[str, int] | None = None,
    alpha_pattern: Mapping[str, float] | None = None,
    use_rslora: bool = False,
    seed: int = 0,
) -> Model:
    """The model with a new adapter, which changes no output until it is trained. Copies no weight.

    The adapter is the model's `nnx.LoRAParam`s, in float32 and sharded as their layers are.

    Args:
      alpha: an adapter's output is scaled by `alpha / rank`. The default is `rank`.
      target_modules: ends of layers' names, such as "q_proj", or one regular expression for a whole name.
      rank_pattern: the rank of the layers whose names end in a match of a regular expression.
      alpha_pattern: likewise their alpha.
      use_rslora: scale by `alpha / sqrt(rank)` instead.
    """
    if nnx.to_flat_state(nnx.state(model, nnx.LoRAParam)):
        raise ValueError("This model has an adapter already. Use merge_lora or with_lora(model, None) first.")
    linears = adaptable_layers(model)
    names = targets(list(linears), target_modules)
    ranks, alphas = rank_pattern or {}, alpha_pattern or {}
    for field, patterns in (("rank_pattern", ranks), ("alpha_pattern", alphas)):
        for pattern in patterns:
            if not any(by_pattern({pattern: True}, name, False) for name in names):
                raise ValueError(f"{pattern!r} in {field} matches none of the target modules.")
    layers = {}
    for name in names:
        own_rank = checked_rank(by_pattern(ranks, name, rank))
        own_alpha = checked_alpha(by_pattern(alphas, name, rank if alpha is None else alpha))
        size_out, size_in = linears[name].weight.get_value().shape
        random = np.random.default_rng([seed, zlib.crc32(name.encode())])
        a = random.uniform(-1, 1, (size_in, own_rank)) / math.sqrt(size_in)  # as peft starts it
        layers[name] = Factors(a, np.zeros((own_rank, size_out)), own_alpha, bool(use_rslora))
    return with_layers(model, placed(layers, model))


def with_lora(model: Model, adapter: Adapter | None) -> Model:
    """The model with this adapter in place of its own, or with none. Copies no array, and takes tracers."""
    return with_layers(model, {} if adapter is None else layers_of(adapter))


def merge_lora(model: Model) -> Model:
    """A model without an adapter whose weights include this one's, to export or to serve at no cost."""
    layers, merged = layers_of(model), with_layers(model, {})
    linears = adaptable_layers(merged)
    for name, factors in layers.items():
        weight = linears[name].weight.get_value()
        if isinstance(weight, QuantizedWeight):
            raise ValueError(
                f"{name} is quantised, and rounding it again would lose most of the adapter. Serve the "
                "adapter with enable_lora, or merge it into the model loaded without quantization."
            )
        change = jnp.matmul(factors.b.T, factors.a.T, precision="highest") * factors.scale
        param: Any = linears[name].weight
        linears[name].weight = param.replace((weight + change).astype(weight.dtype))
    return merged


def adaptable_layers(model: nnx.Module) -> dict[str, Linear]:
    layers = {
        ".".join(map(str, path)).removesuffix(".base_module"): module
        for path, module in nnx.iter_modules(model)
        if isinstance(module, Linear) and module.is_called
    }
    if not layers:
        raise ValueError(
            "pagejax's adapters are for the built-in families. In a model of your own, use nnx.LoRA or "
            "nnx.LoRALinear, whose weights are then part of its params."
        )
    return layers


def layers_of(adapter: Adapter) -> Layers:
    """Reads our own adapters, and those that wrap a layer in `nnx.LoRA`."""
    if not isinstance(adapter, nnx.Module | nnx.State):
        raise ValueError(
            f"An adapter is a model from add_lora or its nnx.state(model, nnx.LoRAParam), not a "
            f"{type(adapter).__name__}: a plain tree has lost the adapter's alpha."
        )
    found: dict[str, dict[str, Any]] = {}
    state = nnx.state(adapter) if isinstance(adapter, nnx.Module) else adapter
    for path, variable in nnx.to_flat_state(state):
        match = _FACTOR.fullmatch(name := ".".join(map(str, path)))
        if not match and not isinstance(variable, nnx.LoRAParam):
            continue
        if not match:
            raise ValueError(f"The adapter's {name} is neither the lora_a nor the lora_b of a layer.")
        if not isinstance(variable, nnx.Variable) or (
            match[2] and match[3] == "b" and "alpha" not in variable.get_metadata()
        ):
            raise ValueError(
                f"The adapter's {name} has lost its metadata, which holds alpha. Put the arrays back with "
                "nnx.replace_by_pure_dict(nnx.state(model, nnx.LoRAParam), arrays)."
            )
        found.setdefault(match[1], {})[match[3]] = variable
    if not found:
        raise ValueError("There is no adapter in this: it holds no nnx.LoRAParam. add_lora adds one.")
    for name, pair in found.items():
        if len(pair) < 2:
            raise ValueError(f"The adapter has only one of lora_a and lora_b for {name}.")
    return {name: _factors(pair["a"], pair["b"]) for name, pair in found.items()}


def _factors(a: nnx.Variable[Any], b: nnx.Variable[Any]) -> Factors:
    metadata, rank = b.get_metadata(), a.get_value().shape[-1]
    return Factors(
        a.get_value(), b.get_value(), metadata.get("alpha", rank), metadata.get("use_rslora", False)
    )


def check_fit(layers: Layers, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """`shapes` has the [out, in] of each layer that can have an adapter."""
    for name, (a, b, *_) in layers.items():
        if name not in shapes:
            raise ValueError(
                f"The adapter changes {name}, which this model has no place for. {ONLY_PROJECTIONS} "
                "Check that it was trained for this model."
            )
        size_out, size_in = shapes[name]
        if len(a.shape) != 2 or (a.shape[0], *b.shape) != (size_in, a.shape[1], size_out) or not a.shape[1]:
            raise ValueError(
                f"{name} has {size_in} inputs and {size_out} outputs, but the adapter's factors for it are "
                f"{a.shape} and {b.shape}. Check that it was trained for this model."
            )


def layer_shapes(model: nnx.Module) -> dict[str, tuple[int, ...]]:
    return {name: layer.weight.get_value().shape for name, layer in adaptable_layers(model).items()}


def with_layers(model: Model, layers: Layers) -> Model:
    check_fit(layers, layer_shapes(model))
    model = nnx.clone(model)
    for _, parent in list(nnx.iter_modules(model)):
        for key, child in list(vars(parent).items()):
            if isinstance(child, nnx.LoRA) and isinstance(child.base_module, Linear):
                setattr(parent, key, child.base_module)
    for name, layer in adaptable_layers(model).items():
        if "lora" in vars(layer):
            del layer.lora
        if name in layers:
            layer.lora = nnx.data(LowRank(layers[name], layer.axes))
    return model


def placed(layers: Layers, model: CausalLM) -> Layers:
    """NumPy factors as float32 on the devices of their weights. No mesh axis splits the rank."""
    linears, on_devices = adaptable_layers(model), {}
    for name, factors in layers.items():
        of_a = of_b = getattr(jax.tree.leaves(linears[name].weight)[0], "sharding", None)
        if isinstance(of_a, NamedSharding):
            rows, columns, *_ = (*of_a.spec, None, None)
            of_a, of_b = (of_a.update(spec=PartitionSpec(*spec)) for spec in ((columns, None), (None, rows)))
        a, b = (np.asarray(factor, np.float32) for factor in factors[:2])
        on_devices[name] = factors._replace(a=jax.device_put(a, of_a), b=jax.device_put(b, of_b))
    return on_devices


def on_host(layers: Layers) -> Layers:
    """As float32 NumPy arrays. Every process that holds a part of them must call it."""

    def gathered(name: str, array: Any) -> np.ndarray:
        if isinstance(array, jax.Array):
            if array.is_deleted():
                raise ValueError(f"The adapter's factors for {name} were donated or deleted.")
            if not array.is_fully_addressable:
                array = multihost_utils.process_allgather(array, tiled=True)
        return np.asarray(array, np.float32)

    with jax.transfer_guard("allow"):
        return {name: f._replace(a=gathered(name, f.a), b=gathered(name, f.b)) for name, f in layers.items()}


def targets(names: list[str], wanted: str | Sequence[str]) -> list[str]:
    if wanted == ALL_LINEAR:
        return names
    chosen = set()
    given: Sequence[object] = [wanted] if isinstance(wanted, str) else wanted or [None]
    for target in given:
        pattern = rf"(.*\.)?(?:{target if isinstance(wanted, str) else re.escape(str(target))})"
        if not (matches := list(filter(_compiled(pattern).fullmatch, names))):
            kinds = sorted({name.rpartition(".")[2] for name in names})
            raise ValueError(
                f"{target!r} in target_modules matches no layer that can have an adapter. This model has "
                f"{', '.join(kinds)}, named like {names[0]}. {ONLY_PROJECTIONS}"
            )
        chosen.update(matches)
    return [name for name in names if name in chosen]


def by_pattern(patterns: Mapping[str, Any], name: str, default: Any) -> Any:
    """peft's rule: the first pattern that matches whole components at the end of the name."""
    found = (value for key, value in patterns.items() if _compiled(rf"(.*\.)?(?:{key})").fullmatch(name))
    return next(found, default)


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern[10:-1]!r} is no regular expression: {error.msg}.") from None


def checked_rank(rank: object) -> int:
    if isinstance(rank, bool) or not isinstance(rank, numbers.Integral) or not 0 < int(rank) <= 2**16:
        raise ValueError(f"An adapter's rank must be a whole number from 1 to {2**16}, not {rank!r}.")
    return int(rank)


def checked_alpha(alpha: Any) -> float:
    is_number = isinstance(alpha, numbers.Real) and not isinstance(alpha, bool)
    if not is_number or not 0 < abs(alpha) < 1e38:
        raise ValueError(f"An adapter's alpha must be a finite number other than 0, not {alpha!r}.")
    return float(alpha)
