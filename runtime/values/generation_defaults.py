"""The sampling defaults of a model's generation_config.json, which the server applies."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from pagejax.errors import InvalidRequestError, check_bool, check_int
from pagejax.runtime.values.sampling_params import SamplingParams, check_token_ids

_APPLIED = (
    *("temperature", "top_p", "top_k", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
OVERRIDABLE = (*_APPLIED, "max_new_tokens", "do_sample", "suppress_tokens")
# What changes the text in transformers and has no counterpart here, with the values that switch it off.
_REFUSED: Mapping[str, tuple[Any, ...]] = {
    "num_beams": (1,),
    "num_return_sequences": (1,),
    "dola_layers": (),
    "guidance_scale": (1,),
    "min_length": (0, 1),  # it counts the prompt
    "min_new_tokens": (0,),
    "max_time": (),
    "stop_strings": ([],),
    "no_repeat_ngram_size": (0,),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "bad_words_ids": ([],),
    "force_words_ids": ([],),
    "constraints": ([],),
    "sequence_bias": ([], {}),
    "begin_suppress_tokens": ([],),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "token_healing": (False,),
    "watermarking_config": (),
}
_REFUSED_WHEN_SAMPLING = {"typical_p": (1,), "top_h": (), "epsilon_cutoff": (0,), "eta_cutoff": (0,)}
_REFUSED_WHEN_GREEDY = {"penalty_alpha": (0,)}  # contrastive search

_logger = logging.getLogger(__name__)


def defaults_from_generation_config(
    config: Mapping[str, Any], max_model_len: int, vocab_size: int
) -> dict[str, Any]:
    """The `SamplingParams` keywords that the file sets. A bad or unsupported field is refused by name."""
    given: dict[str, Any] = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in config.items()
        if value is not None
    }
    try:
        samples = check_bool("do_sample", given.get("do_sample", True))
        checked = SamplingParams(**{name: given[name] for name in _APPLIED if name in given})
        defaults = {name: getattr(checked, name) for name in _APPLIED if name in given}
        suppressed = check_token_ids("suppress_tokens", given.get("suppress_tokens", ()))
        if bias := {token: -100.0 for token in suppressed if token < vocab_size}:  # others are never drawn
            defaults["logit_bias"] = bias
        if "max_new_tokens" in given:
            defaults["max_tokens"] = check_int("max_new_tokens", given["max_new_tokens"], 1)
        elif "max_length" in given and check_int("max_length", given["max_length"]) < max_model_len:
            # Many files carry a small one by accident, and vLLM ignores it too.
            _logger.warning("max_length of generation_config.json is not applied; max_new_tokens would be.")
    except InvalidRequestError as error:
        raise ValueError(f"In the model's generation_config.json, {error}") from None
    refused = {**_REFUSED, **(_REFUSED_WHEN_SAMPLING if samples else {})}
    if not given.get("do_sample"):  # without the field, transformers is greedy
        refused |= _REFUSED_WHEN_GREEDY
    for name, neutral in refused.items():
        if name in given and given[name] not in neutral:
            raise ValueError(
                f"In the model's generation_config.json, {name} is {json.dumps(given[name])[:80]}, which "
                "pagejax cannot apply as a default."
            )
    return defaults if samples else defaults | {"temperature": 0.0}
