"""SmolLM3: a Llama in which every fourth layer has no rope."""

from dataclasses import replace

from pagejax.models.config import DecoderConfig, Fields
from pagejax.models.families.shared import LLAMA_RENAMES, Family, rotary_decoder, with_windows
from pagejax.models.loading.tensor_names import TensorNames


def describe(fields: Fields) -> DecoderConfig:
    fields = fields.with_defaults(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=11008,
        num_hidden_layers=36,
        num_attention_heads=16,
        num_key_value_heads=4,
        max_position_embeddings=32768,
        rope_theta=2e6,
        no_rope_layer_interval=4,
        tie_word_embeddings=True,
    )
    config = rotary_decoder(fields)
    count, rotates = len(config.layers), fields.get("no_rope_layers")  # despite its name, 1 means rope
    if rotates is None:
        rotates = [(layer + 1) % fields.size("no_rope_layer_interval") != 0 for layer in range(count)]
    if not isinstance(rotates, list) or len(rotates) < count or any(flag not in (0, 1) for flag in rotates):
        raise fields.invalid("no_rope_layers", f"a 0 or a 1 for each of {count} layers")
    if fields.flag("use_sliding_window") or "sliding_attention" in (fields.get("layer_types") or ()):
        config = with_windows(config, fields, lambda layer: not rotates[layer])
    layers = [layer if rotates[i] else replace(layer, rope=None) for i, layer in enumerate(config.layers)]
    return replace(config, layers=tuple(layers), mlp_bias=fields.flag("mlp_bias"))


SMOLLM3 = Family(
    architecture="SmolLM3ForCausalLM",
    model_type="smollm3",
    describe=describe,
    tensor_names=TensorNames(renames=LLAMA_RENAMES),
)
