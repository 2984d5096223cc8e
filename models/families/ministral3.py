"""Ministral 3: a Mistral with YaRN, whose queries grow with their position."""

from dataclasses import replace

from pagejax.models.config import DecoderConfig, Fields
from pagejax.models.families.mistral import MISTRAL
from pagejax.models.families.shared import Family, refuse_mixed_windows, rope_parameters

_YARN = {
    **{"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384},
    **{"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
}


def describe(fields: Fields) -> DecoderConfig:
    fields = fields.with_values(rope_parameters=fields.get("rope_parameters") or _YARN).with_defaults(
        vocab_size=131072,
        num_hidden_layers=34,
        head_dim=128,
        max_position_embeddings=262144,
        rms_norm_eps=1e-5,
        rope_theta=1e4,
        sliding_window=None,
    )
    refuse_mixed_windows(fields)
    rope = Fields(rope_parameters(fields))
    rest = {
        k: v for k, v in rope.values.items() if k not in ("llama_4_scaling_beta", "max_position_embeddings")
    }
    config = MISTRAL.describe(fields.with_values(rope_scaling=None, rope_parameters=rest))
    if rope.get("llama_4_scaling_beta") == 0:
        return config
    growth = (
        rope.number("llama_4_scaling_beta"),
        rope.size("original_max_position_embeddings", maximum=2**31 - 1),
    )
    layers = [replace(x, rope=x.rope and replace(x.rope, query_growth=growth)) for x in config.layers]
    return replace(config, layers=tuple(layers))


def describe_beside_vision(fields: Fields) -> DecoderConfig:
    """Mistral Small 3 has the same wrapper around a plain Mistral."""
    text = Fields(fields.section("text_config")).with_defaults(model_type="mistral")
    text = text.with_defaults(tie_word_embeddings=fields.flag("tie_word_embeddings"))
    if not fields.get("text_config") or text.get("model_type") not in ("ministral3", "mistral"):
        raise fields.invalid("text_config", "one whose model_type is ministral3 or mistral")
    return describe(text) if text.get("model_type") == "ministral3" else MISTRAL.describe(text)


MINISTRAL3 = Family(
    architecture="Ministral3ForCausalLM",
    model_type="ministral3",
    describe=describe,
    tensor_names=replace(MISTRAL.tensor_names, unused=r"^(vision_tower|multi_modal_projector)\."),
)
MISTRAL3_WITH_VISION = replace(
    MINISTRAL3,
    architecture="Mistral3ForConditionalGeneration",
    model_type="mistral3",
    describe=describe_beside_vision,
)
