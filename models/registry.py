"""Which model serves which `architectures` entry of config.json."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

from flax import nnx

from pagejax.models.causal_lm import CausalLM, variables
from pagejax.models.config import DecoderConfig, Fields, ModelShape
from pagejax.models.decoder import Decoder
from pagejax.models.families import FAMILIES
from pagejax.models.families.heads import find_head, with_head
from pagejax.models.families.shared import Family

ModelFactory = Callable[[dict[str, Any], nnx.Rngs], CausalLM]

# With these, models of other types reuse Llama's tensors and compute something else. The neutral values.
_FIELDS_OF_LOOKALIKES = {
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale"), 1),
    **dict.fromkeys(("attention_multiplier", "scale_emb", "scale_depth", "clip_qkv", "no_rope_layers")),
}

_registered: dict[str, ModelFactory] = {}
_logger = logging.getLogger(__name__)


def register_model(architecture: str, factory: ModelFactory) -> None:
    """Serves checkpoints whose config.json lists `architecture` with `factory(config, rngs)`.

    register_model("MyForCausalLM", MyModel)  # a subclass of CausalLM

    The factory gets config.json as a dictionary. It runs under `eval_shape`, so its initialisers cost
    nothing. Registering a name again, or a built-in one, replaces it for the models opened afterwards.
    """
    if not isinstance(architecture, str) or not callable(factory):
        raise ValueError('register_model takes a name and a class, as in register_model("MyLM", MyLM).')
    _registered[architecture] = factory


def build_abstract_module(config: dict[str, Any]) -> tuple[CausalLM, Family | None]:
    """The module that config.json describes, with shapes in place of its weights, and its built-in family."""
    fields = Fields(config)
    names = fields.get("architectures") or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise fields.invalid("architectures", "a list of names")
    for name in names:
        if name in _registered:
            return _build_registered(name, config), None
    family, head = find_head(names, fields) or (_find_family(names, fields), None)
    if family.architecture in _registered and head is None:
        return _build_registered(family.architecture, config), None
    description = family.describe(fields)
    _check_model_type(family, description, fields)
    description = with_head(description, head, fields) if head else description
    module = nnx.eval_shape(lambda: Decoder(description))
    module.architecture = family.architecture
    return module, family


def _find_family(names: list[str], fields: Fields) -> Family:
    for family in FAMILIES:
        if family.architecture in names:
            return family
    for family in FAMILIES:
        if family.model_type != fields.get("model_type"):
            continue
        if not names:
            return family
        # A trainer's wrapper puts its own name in front, as in FSDPLlamaForCausalLM. With an auto_map, the
        # name is that of code in the checkpoint, which may compute anything.
        is_wrapped = any(name.lower().endswith(family.architecture.lower()) for name in names)
        if is_wrapped and not fields.get("auto_map"):
            _logger.warning("config.json names %s. Loading it as %s.", ", ".join(names), family.architecture)
            return family
    known = sorted({*_registered, *(family.architecture for family in FAMILIES)})
    raise ValueError(
        f"Unknown architecture {', '.join(names) or fields.get('model_type')} in config.json. "
        f"pagejax knows {', '.join(known)}. pagejax.models.register_model adds your own."
    )


def _check_model_type(family: Family, description: DecoderConfig, fields: Fields) -> None:
    """vLLM goes by `architectures` and transformers by `model_type`, so the two must mean one model."""
    model_type = fields.get("model_type")
    if model_type in (None, family.model_type):
        return
    other = next((other for other in FAMILIES if other.model_type == model_type), None)
    if other is None:
        for name, neutral in _FIELDS_OF_LOOKALIKES.items():
            fields.require(name, neutral)
        _logger.warning(
            "config.json has the model_type %r. Loading it as %s.", model_type, family.architecture
        )
        return
    with contextlib.suppress(ValueError):
        if other.describe(fields) == description:
            return
    raise ValueError(
        f"In config.json, architectures names {family.architecture} and model_type is {model_type}, "
        "which are different models. Correct the one that is wrong."
    )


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
            raise ValueError(
                f"Beside random streams, the model registered as {name} may hold only nnx.Param, "
                f"and {path} is none."
            )
    module.eval()  # type: ignore[no-untyped-call]
    return module
