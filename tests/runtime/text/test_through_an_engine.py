"""A Mistral folder with one tokenizer file, which has one token more than the model, from load to text."""

import collections
import random
import re

import pytest

from pagejax import SamplingParams, StructuredOutputsParams
from tests.runtime.text.vocabularies import EOS, spell, tokenizer_of, write_sentencepiece_model, write_tekken
from tests.support.engines import generate, small_llm
from tests.support.tiny import write_tiny_checkpoint

PROMPT = "hi 🎉🎉"
PATTERN = '"[ a#é🎉]{2,5}"'


def random_params(rng, kind):
    liked = spell(kind, "a#") + tokenizer_of(kind).encode(" the", add_special_tokens=False)
    return SamplingParams(
        seed=rng.randrange(10**6),
        temperature=2,
        max_tokens=30,
        logit_bias=dict.fromkeys(liked, 8),
        stop=rng.choice([None, ["aa"], ["é", " the"]]),
        stop_token_ids=rng.choice([None, spell(kind, "#")]),
        structured_outputs=rng.choice([None, StructuredOutputsParams(regex=PATTERN)]),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "write"), [("tekken", write_tekken), ("tokenizer.model", write_sentencepiece_model)]
)
def test_stop_strings_stop_tokens_and_grammars_in_any_combination(tmp_path, kind, write):
    tokenizer, rng = tokenizer_of(kind), random.Random(kind)
    write_tiny_checkpoint(
        tmp_path, "mistral", vocab_size=tokenizer.num_ids - 1, eos_token_id=EOS, num_hidden_layers=1
    )
    for path in tmp_path.glob("tokenizer*.json"):
        path.unlink()
    all_params = [random_params(rng, kind) for _ in range(100)]
    with small_llm(write(tmp_path), num_pages=64) as llm:
        outputs = generate(llm, [PROMPT] * len(all_params), all_params)

    endings = collections.Counter()
    for params, output in zip(all_params, outputs, strict=True):
        (sample,) = output.outputs
        shown = sample.token_ids[:-1] if isinstance(sample.stop_reason, int) else sample.token_ids
        whole = tokenizer.decode(output.prompt_token_ids + shown, skip_special_tokens=True)
        assert not any(stop in sample.text for stop in params.stop_strings)
        if isinstance(sample.stop_reason, str):
            assert whole.startswith(PROMPT + sample.text + sample.stop_reason)
        else:
            assert whole == PROMPT + sample.text
            if params.structured_outputs:
                assert sample.finish_reason == "stop" and re.fullmatch(PATTERN, sample.text)
        endings[bool(params.structured_outputs), type(sample.stop_reason)] += 1
    assert len(endings) == 6, endings
