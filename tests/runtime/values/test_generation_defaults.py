"""Each field of generation_config.json is a default, has no effect on the text, or is refused by name."""

import pytest

from pagejax.runtime.values.generation_defaults import defaults_from_generation_config

NO_EFFECT = {
    **{"eos_token_id": [1, 106], "pad_token_id": 0, "cache_implementation": "hybrid", "use_cache": False},
    **{"num_beams": 1, "typical_p": 1.0, "no_repeat_ngram_size": 0, "bad_words_ids": None, "min_length": 0},
    **{"length_penalty": 2.0, "suppress_tokens": [], "max_length": 4096, "_from_model_config": True},
}
PENALTIES = {"presence_penalty": 1.5, "frequency_penalty": -0.5, "repetition_penalty": 1.05}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (NO_EFFECT, {}),
        (PENALTIES, PENALTIES),
        ({"suppress_tokens": [511, 512, 7]}, {"logit_bias": {511: -100.0, 7: -100.0}}),  # as Gemma 4 12B has
        ({"temperature": 0.9, "top_p": 0.6, "max_length": 4096}, {"temperature": 0.9, "top_p": 0.6}),
        ({"top_k": 50.0, "max_new_tokens": 2048.0}, {"top_k": 50, "max_tokens": 2048}),
        ({"do_sample": True, "temperature": 1, "top_p": None, "penalty_alpha": 0.6}, {"temperature": 1.0}),
        ({"do_sample": False, "temperature": 0.6, "typical_p": 0.5}, {"temperature": 0.0}),
    ],
)
def test_defaults(config, expected, caplog):
    defaults = defaults_from_generation_config(config, 4096, 512)
    assert {k: (v, type(v)) for k, v in defaults.items()} == {k: (v, type(v)) for k, v in expected.items()}
    assert not caplog.records


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("top_k", 50.5), ("top_k", True), ("top_p", 0), ("top_p", 1.5), ("temperature", "0.6")],
        *[("temperature", float("nan")), ("presence_penalty", 3), ("repetition_penalty", 0.0)],
        *[("max_new_tokens", 0), ("max_new_tokens", float("inf")), ("do_sample", "false")],
        *[("num_beams", 4), ("typical_p", 0.9), ("no_repeat_ngram_size", 3), ("bad_words_ids", [[5]])],
        *[("suppress_tokens", [-1]), ("suppress_tokens", 7), ("forced_eos_token_id", 0), ("min_length", 8)],
        *[("num_return_sequences", 3), ("penalty_alpha", 0.6), ("encoder_repetition_penalty", 0.9)],
    ],
)
def test_a_bad_or_unsupported_field_is_named(name, value):
    with pytest.raises(ValueError, match=rf"generation_config\.json, {name} "):
        defaults_from_generation_config({name: value}, 4096, 512)


def test_a_max_length_below_the_context_is_named(caplog):
    assert defaults_from_generation_config({"max_length": 20}, 4096, 512) == {}
    assert "max_length" in caplog.text
