"""Which weights of a model are quantised, and how float ones become so."""

import functools
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from pagejax.models.causal_lm import CausalLM, Params, flatten, variables
from pagejax.models.decoder import Decoder
from pagejax.models.loading.loader import Forms, Loader, Targets
from pagejax.models.loading.quantized.config import METHODS
from pagejax.pallas_kernels.matmul.quantized.quantize import SCHEMES, form_like, form_of, quantize
from pagejax.pallas_kernels.matmul.quantized.weight import QuantizedWeight, Weight

_TABLES = ("lm_head.weight", "embed_tokens.weight")  # the first that a model has is its head
# In every scheme. It is half the bytes of bfloat16, and fewer bits would cost more there than anywhere.
_HEAD_SCHEME = "int8"
_DUMMY_INPUT_SCALE = 1 / 16  # their activations stay near 1


def check_name(quantization: str | None) -> None:
    """Refuses, before any download, what is right for no checkpoint."""
    if quantization is not None and _plain(quantization) not in (*SCHEMES, *METHODS):
        raise ValueError(
            f"quantization must be one of {', '.join(SCHEMES)}, not {quantization!r}. A checkpoint that is "
            f"quantised already, by {', '.join(METHODS)}, needs none."
        )


def _plain(name: str) -> str:
    """vLLM's users name the checkpoint's own method, or one of its kernels for that."""
    return str(name).lower().removesuffix("_marlin").replace("_", "-")


def choose_forms(module: CausalLM, stored: Forms, method: str | None, quantization: str | None) -> Forms:
    """The form of each weight that is quantised: that of the files, or else by the scheme asked for."""
    if (stored or quantization) and not isinstance(module, Decoder):
        raise ValueError("Quantised weights are for the built-in families, and not for a model of your own.")
    shapes = quantizable_shapes(module)
    if stored:
        _check_method(stored, method, quantization)
        return {name: form for name, form in stored.items() if name in shapes}
    if quantization is None:
        return {}
    if quantization not in SCHEMES:
        raise ValueError(
            f"quantization is {quantization!r}, but this checkpoint is not quantised. "
            f"To quantise it while it loads, choose one of {', '.join(SCHEMES)}."
        )
    head = next(name for name in _TABLES if name in shapes)
    forms = {name: form_of(quantization, shape) for name, shape in shapes.items() if name not in _TABLES}
    return forms | {head: form_of(_HEAD_SCHEME, shapes[head])}


def quantizable_shapes(module: CausalLM) -> dict[str, tuple[int, ...]]:
    """The float shapes of the weights that the module can hold quantised."""
    weights = variables(module).items()
    return {name: each.get_value().shape for name, each in weights if name in _TABLES or _is_multiplied(each)}


def forms_in(module: CausalLM, weights: Mapping[str, Any]) -> Forms:
    """Those of a caller's quantised weights, which the module must be able to read."""
    given = {
        name: weights[name] for name in variables(module) if isinstance(weights.get(name), QuantizedWeight)
    }
    shapes = quantizable_shapes(module) if given and isinstance(module, Decoder) else {}
    forms = {}
    for name, weight in given.items():
        if name not in shapes:
            raise ValueError(f"params {name} is quantised, but the model needs it as an array of floats.")
        forms[name] = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), weight)
        if forms[name] != form_like(weight, shapes[name]):
            raise ValueError(
                f"params {name} does not have the arrays of a {shapes[name]} weight in {weight.kind} with "
                f"groups of {weight.group_shape}."
            )
    return forms


def _is_multiplied(variable: Any) -> bool:
    """Whether its layer only ever hands it to `dense_matmul` or `grouped_matmul`."""
    metadata = variable.get_metadata()
    axes = list(metadata.get("logical_axes") or ())
    return bool(metadata.get("quantizable")) or (len(axes) == 3 and axes[0] == "experts")


def quantized_in(params: Params) -> Forms:
    return {name: weight for name, weight in flatten(params).items() if isinstance(weight, QuantizedWeight)}


def main_kind(forms: Forms) -> str:
    return statistics.mode(form.kind for form in forms.values())


def _check_method(stored: Forms, method: str | None, quantization: str | None) -> None:
    kind = main_kind(stored)
    if _plain(quantization or kind) not in (kind, method):
        raise ValueError(
            f"quantization is {quantization!r}, but this checkpoint is quantised already, to {kind}"
            f"{f' by {method}' * bool(method)}. Leave it out, or use the model's unquantised release."
        )


def float_target(target: QuantizedWeight) -> jax.ShapeDtypeStruct:
    """The float weight that a target stands for, on the same devices."""
    sharding = target.values.sharding
    if isinstance(sharding, NamedSharding) and target.ndim == 3:
        experts, rows, columns = sharding.spec
        sharding = sharding.update(spec=PartitionSpec(experts, columns, rows))
    return jax.ShapeDtypeStruct(target.shape, target.dtype, sharding=sharding)


@functools.lru_cache(maxsize=64)
def quantizer(target: QuantizedWeight) -> Callable[[jax.Array], QuantizedWeight]:
    """One program for all weights of a form. It takes a `float_target`."""

    def quantize_weight(weight: jax.Array) -> QuantizedWeight:
        # Without calibration, an order has no purpose.
        rounded = quantize(weight, target.replace(order=None))
        if (order := target.order) is not None:
            rounded = rounded.replace(
                order=jnp.broadcast_to(jnp.arange(order.shape[-1], dtype=order.dtype), order.shape)
            )
        if (scale := target.input_scale) is not None:
            rounded = rounded.replace(input_scale=jnp.full(scale.shape, _DUMMY_INPUT_SCALE, scale.dtype))
        return rounded

    shardings = jax.tree.map(lambda leaf: leaf.sharding, target)

    def quantize_on_any_mesh(weight: jax.Array) -> Any:
        if not (mesh := jax.typeof(weight).sharding.mesh).explicit_axes:
            return quantize_weight(weight)
        # Explicit axes, the default of `jax.make_mesh`, would ask each reshape for its sharding.
        specs = jax.tree.map(lambda sharding: sharding.spec, shardings)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(quantize_weight, out_sharding=specs)(weight)

    return jax.jit(quantize_on_any_mesh, out_shardings=shardings)


def load_weights(loader: Loader, targets: Targets, seed: int) -> dict[str, Weight]:
    """Rounds what the files hold as floats. Only the largest weight's worth of those exists at once."""
    rounded = {
        name: target
        for name, target in targets.items()
        if isinstance(target, QuantizedWeight) and name not in loader.quantized
    }
    weights: dict[str, Weight] = {}
    with jax.set_mesh(None):  # the caller's may be active
        for batch in _batches({name: float_target(target) for name, target in rounded.items()}):
            floats: dict[str, Any] = loader.load(batch, seed)
            weights |= jax.block_until_ready(
                {name: quantizer(rounded[name])(floats.pop(name)) for name in batch}
            )
    weights |= loader.load({name: target for name, target in targets.items() if name not in rounded}, seed)
    return {name: weights[name] for name in targets}


def _batches(targets: Mapping[str, jax.ShapeDtypeStruct]) -> Iterator[Targets]:
    """Small weights go together, since each call of a loader may open a whole checkpoint."""
    room = limit = max((target.size for target in targets.values()), default=0)
    batch: Targets = {}
    for name, target in sorted(targets.items(), key=lambda item: -item[1].size):  # while memory is emptiest
        if target.size > room:
            yield batch
            batch, room = {}, limit
        batch[name], room = target, room - target.size
    if batch:
        yield batch
