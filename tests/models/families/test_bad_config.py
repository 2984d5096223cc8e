"""A field of config.json that cannot be applied is refused by name."""

import json

import pytest

from pagejax.models import open_model
from pagejax.models.config import Fields
from pagejax.models.families import FAMILIES
from tests.support import tiny
from tests.support.recent import RECENT
from tests.support.tiny import tiny_config, write_json


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("llama", {"architectures": ["BertModel"]}, "BertModel.*LlamaForCausalLM.*register_model"),
        ("llama", {"architectures": ["LlamaForQuestionAnswering"]}, "Unknown architecture"),
        ("qwen2", {"architectures": ["FSDPLlamaForCausalLM"]}, "Unknown architecture"),
        ("llama", {"architectures": ["MyLlamaForCausalLM"], "auto_map": {"a": "b"}}, "Unknown architecture"),
        ("gemma3_text", {"text_config": {"quantization_config": {"bits": 4}}}, "quant_method is missing"),
        ("llama", {"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "full_attention"),
        ("llama", {"rope_scaling": {"type": "yarn", "rope_theta": 1}}, "rope_theta"),
        ("llama", {"rope_theta": 10**400}, "rope_theta"),
        ("llama", {"vocab_size": 10**30}, "vocab_size"),
        ("llama", {"head_dim": None, "hidden_size": 4}, "num_attention_heads"),
        ("llama", {"layer_types": ["full_attention", "mamba"]}, "layer_types"),
        ("llama", {"eos_token_id": True}, "eos_token_id"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, "quantised by hqq"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, 'rope_type is "dynamic"'),
        ("llama", {"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ("llama", {"rope_parameters": {"mrope_section": [2, 3, 3]}}, "mrope_section"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"hidden_act": "xielu"}, "hidden_act"),
        ("llama", {"hidden_size": "64"}, "hidden_size"),
        ("llama", {"num_hidden_layers": 0}, "num_hidden_layers"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ("llama", {"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ("llama", {"torch_dtype": "int8"}, "torch_dtype"),
        ("llama", {"eos_token_id": "</s>"}, "eos_token_id"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("llama", {"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ("llama", {"head_dim": 10**12}, "head_dim"),
        ("mistral", {"model_type": "llama"}, "MistralForCausalLM and model_type is llama"),
        ("llama", {"model_type": "mistral"}, "LlamaForCausalLM and model_type is mistral"),
        ("llama", {"model_type": "granite", "residual_multiplier": 0.22}, "residual_multiplier"),
        ("mixtral", {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ("qwen3_moe", {"layer_types": ["full_attention"] * 2, "use_sliding_window": True}, "layer_types"),
        ("mixtral", {"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method"),
        ("deepseek_v3", {"n_group": 3}, "n_group"),
        ("deepseek_v3", {"topk_group": 1, "num_experts_per_tok": 5}, "topk_group"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "num_kv_shared_layers.*layer 1"),
        ("gemma4_text", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        ("gemma4_text", {"vocab_size_per_layer_input": 256}, "vocab_size_per_layer_input"),
        ("gpt_oss", {"hidden_act": "gelu"}, "hidden_act"),
        ("phi3", {"partial_rotary_factor": 0.5}, "short_factor.*a list of 4"),
        ("glm4_moe", {"partial_rotary_factor": 0.2}, "3 elements to rotate"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("mistral", {"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
    ],
)
def test_bad_config(family, overrides, message, tmp_path):
    write_json(tmp_path / "config.json", tiny_config(family, **overrides))
    with pytest.raises(ValueError, match=message):
        open_model(tmp_path, "dummy")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_saved_by_a_windows_editor(encoding, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny_config(), indent=2), encoding, newline="\r\n")
    assert open_model(tmp_path, "dummy").shape.hidden_size == 64


def test_a_field_that_is_given_twice_is_named(tmp_path, caplog):
    added = '{"rope_scaling": {"type": "linear", "factor": 4.0}, "vocab_size": 512, '
    (tmp_path / "config.json").write_text(added + json.dumps(tiny_config(rope_scaling=None))[1:])
    assert open_model(tmp_path, "dummy").shape.max_model_len == 512
    assert ["'rope_scaling' twice" in message for message in caplog.messages] == [True]


def test_every_family_has_a_tiny_checkpoint():
    tested = {
        family.describe.__module__ for family in FAMILIES if family.model_type in tiny.FAMILIES | RECENT
    }
    assert tested == {family.describe.__module__ for family in FAMILIES}


@pytest.mark.parametrize("name", tiny.FAMILIES | RECENT)
def test_any_value_in_any_field_is_read_or_refused_as_config_json(name):
    describe = next(family.describe for family in FAMILIES if family.model_type == name)
    rope = {"type": "yarn", "factor": 2.0, "beta_fast": 8, "mscale": 1, "mscale_all_dim": 1}
    rope |= {"original_max_position_embeddings": 64, "rope_theta": 100}
    config = dict.fromkeys(
        ("layer_types", "rope_parameters", "text_config", "mlp_only_layers")
    ) | tiny_config(name)
    config = dict.fromkeys(("no_rope_layers", "per_layer_config") if name in RECENT else ()) | config
    odd = [None, True, 0, -1, 1e-320, 0.5, 10**15, 10**400, float("inf"), "", "1", [], [[]], [{}], {"a": []}]
    changes = [{field: value} for field in config for value in odd]
    changes += [{"rope_scaling": {**rope, field: value}} for field in rope for value in odd]
    for change in changes:
        try:
            describe(Fields(config | change))
        except ValueError as error:
            assert str(error).startswith("In config.json, "), change
