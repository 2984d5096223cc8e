"""config.json is read as transformers reads it."""

import json

import jax
import jax.numpy as jnp
import pytest

from pagejax.models import open_model
from pagejax.models.layers.delta_net import DeltaHeads
from pagejax.runtime.values import generation_defaults as defaults
from tests.models.families.published import PUBLISHED
from tests.models.reference import FIXTURES
from tests.support.tiny import tiny_config, write_json


@pytest.fixture
def opened(tmp_path):
    def opened(config):
        write_json(tmp_path / "config.json", config)
        return open_model(tmp_path, "dummy")

    return opened


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configs(name, opened):
    (values, context), expected = PUBLISHED[name], json.loads((FIXTURES / "published.json").read_text())[name]
    source = opened(values)
    config = source._module.with_context(1).config  # transformers starts with the short factors of LongRoPE
    assert (source.shape.max_model_len, source.dtype.name) == (context, expected["dtype"])
    assert sum(leaf.size for leaf in jax.tree.leaves(source._module.params)) == expected["num_weights"]
    assert config.norm_eps == expected["norm_eps"]
    for layer, kind in zip(config.layers, expected["layers"], strict=True):
        wanted, rope = expected["kinds"][kind], layer.rope
        assert layer.sliding_window == wanted["window"]
        scale = None if isinstance(layer.mixer, DeltaHeads) else layer.scale or config.head_dim**-0.5
        assert scale == pytest.approx(wanted["scale"])
        rotation = [rope.magnitude, *rope.frequencies[::8]] if rope else []
        assert rotation == pytest.approx(wanted["rope"] or [], rel=1e-6)
    chosen = {layer.experts.per_token for layer in config.layers if layer.experts}
    assert chosen == {expected["experts_per_token"]} - {None}


@pytest.mark.parametrize(
    ("family", "scaling", "context"),
    [
        ("llama", {}, 512),
        ("qwen2", {"original_max_position_embeddings": 32}, 128),  # the 128 is already scaled
        ("llama", {"factor": 0.5}, 128),
        ("gemma3_text", {}, 128),
    ],
)
def test_the_context_under_linear_scaling(family, scaling, context, opened):
    scaling = {"type": "linear", "factor": 4.0, **scaling}
    source = opened(tiny_config(family, max_position_embeddings=128, rope_scaling=scaling))
    assert source.shape.max_model_len == context


def test_a_rope_setting_without_effect_is_named(opened, caplog):
    opened(PUBLISHED["qwen3_attn_factor"][0])
    assert "'attn_factor' has no effect" in caplog.text
    opened(tiny_config(rope_scaling={"factor": 4.0}))  # it names no type
    assert "'factor' has no effect" in caplog.text


@pytest.mark.parametrize(
    "names",
    [
        {"architectures": ["FSDPLlamaForCausalLM"]},
        {"architectures": ["MistralForCausalLM"], "sliding_window": None},
        {"model_type": "mistral", "sliding_window": None},
        {"model_type": "Yi"},
    ],
)
def test_other_names_for_a_llama(names, opened):
    assert opened(tiny_config(**names))._module.config == opened(tiny_config())._module.config


@pytest.mark.parametrize(
    ("fields", "dtype"),
    [
        ({"torch_dtype": None, "text_config": {"torch_dtype": "bfloat16"}}, jnp.bfloat16),
        ({"dtype": "float16", "text_config": {"dtype": "bfloat16"}}, jnp.float16),
        ({"torch_dtype": "torch.half"}, jnp.float16),
        ({"torch_dtype": "float64"}, jnp.float32),
    ],
)
def test_dtypes(fields, dtype, opened):
    assert opened(tiny_config(**fields)).dtype == dtype


def test_either_level_of_gemma_3_unties_its_head(opened):
    config = {"model_type": "gemma3", "text_config": tiny_config("gemma3_text")}
    assert "lm_head" not in opened(config)._module.params
    assert "lm_head" in opened({**config, "tie_word_embeddings": False})._module.params


def test_sampling_fields_of_config_json_count_only_without_a_generation_config(opened, tmp_path):
    config = tiny_config(do_sample=False, top_k=50, temperature=0.7, no_repeat_ngram_size=3)
    assert opened(config).generation_config == {"temperature": 0.7, "no_repeat_ngram_size": 3}
    write_json(tmp_path / "generation_config.json", {"eos_token_id": [-1, 7.0]})
    assert ("temperature" in opened(config).generation_config, opened(config).eos_token_ids) == (False, (7,))


def test_config_json_can_give_every_field_that_is_applied_or_refused(opened):
    tables = (
        defaults._APPLIED,
        defaults._REFUSED,
        defaults._REFUSED_WHEN_SAMPLING,
        defaults._REFUSED_WHEN_GREEDY,
    )
    fields = {name: 7 for table in tables for name in table}
    assert opened(tiny_config(**fields)).generation_config == fields
    assert opened(tiny_config(top_k=3, text_config=fields)).generation_config == fields | {"top_k": 3}
