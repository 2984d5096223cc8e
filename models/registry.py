"""Which model serves which `architectures` entry of config.json."""

from collections.abc import Callable
from typing import Any

from flax import nnx

from pagejax.models.causal_lm import CausalLM, variables
from pagejax.models.config import Fields, ModelShape
from pagejax.models.decoder import Decoder
from pagejax.models.families.shared import FAMILIES

ModelFactory = Callable[[dict[str, Any], nnx.Rngs], CausalLM]

_registered: dict[str, ModelFactory] = {}


def register_model(architecture: str, factory: ModelFactory) -> None:
    """Serves checkpoints whose config.json lists `architecture` with `factory(config, rngs)`.

    register_model("MyForCausalLM", MyModel)  # a subclass of CausalLM

    The factory gets config.json as a dictionary. It runs under `eval_shape`, so its initialisers cost
    nothing. Registering a name again, or a built-in one, replaces it for the models opened afterwards.
    """
    if not isinstance(architecture, str) or not callable(factory):
        raise ValueError('register_model takes a name and a class, as in register_model("MyLM", MyLM).')
    _registered[architecture] = factory


def build_abstract_module(config: dict[str, Any]) -> CausalLM:
    """The module that config.json describes, with shapes in place of its weights."""
    fields = Fields(config)
    for name in ("quantization_config", "quantization", "compression_config"):
        if fields.get(name):
            raise ValueError(
                f"config.json has a {name}: pre-quantised checkpoints are not supported. "
                "Use the model's bfloat16, float16 or float32 release."
            )
    names = fields.get("architectures") or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise fields.invalid("architectures", "a list of names")
    for name in names:
        if name in _registered:
            return _build_registered(name, config)
    for architecture, model_type, describe in FAMILIES:
        if architecture in names or (not names and model_type == fields.get("model_type")):
            description = describe(fields)
            break
    else:
        known = sorted({*_registered, *(architecture for architecture, _, _ in FAMILIES)})
        raise ValueError(
            f"Unknown architecture {', '.join(names) or fields.get('model_type')} in config.json. "
            f"pagejax knows {', '.join(known)}. pagejax.models.register_model adds your own."
        )
    return nnx.eval_shape(lambda: Decoder(description))


def _build_registered(name: str, config: dict[str, Any]) -> CausalLM:
    module = nnx.eval_shape(lambda: _registered[name](config, nnx.Rngs(0)))
    if not isinstance(module, CausalLM) or not isinstance(getattr(module, "shape", None), ModelShape):
        raise ValueError(
            f"The model registered as {name} must subclass CausalLM and set shape to a ModelShape."
        )
    for method in ("hidden_states", "logits"):
        if getattr(type(module), method) is getattr(CausalLM, method):
            raise ValueError(f"The model registered as {name} must define {method}.")
    for path, variable in variables(module).items():
        if not isinstance(variable, nnx.Param):
            raise ValueError(f"The model registered as {name} may hold only nnx.Param, and {path} is none.")
    return module
