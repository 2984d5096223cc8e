"""Thoughts under a real engine: a grammar binds after one, and a budget closes one."""

import dataclasses
import random
import re

import numpy as np
import pytest

from pagejax import InvalidRequestError, SamplingParams, StructuredOutputsParams
from pagejax.runtime.text.answers.formats import THOUGHT_FORMATS
from pagejax.runtime.text.answers.thinking import ThinkingGrammar, ThoughtTracker
from pagejax.runtime.values.messages import Thought
from tests.runtime.text.answers.reading import read
from tests.runtime.text.answers.test_call_grammar import vocabulary  # noqa: F401 (a fixture)
from tests.support.tiny import EOS_TOKEN_ID

HI = [{"role": "user", "content": "Hi"}]
OPENS = "{{ messages[0].content }}<think>"
YES_OR_NO = StructuredOutputsParams(choice=["yes", "no", "<no>"])


@pytest.mark.parametrize("start", ["inside", "offered", "over"])
@pytest.mark.parametrize("form", THOUGHT_FORMATS, ids=lambda each: each.names[0])
def test_every_way_through_keeps_to_the_budget_and_then_to_the_grammar(vocabulary, form, start):  # noqa: F811
    rng, compiler, tokenizer = random.Random(0), vocabulary.compiler, vocabulary.tokenizer
    thought = Thought(form.opener, form.closer, start, form.leads[0] if form.leads else "")
    fresh, thoughts = ThinkingGrammar(compiler, thought, 40, compiler.compile(YES_OR_NO)), 0
    for _ in range(30):
        grammar, tracker, tokens = fresh.copy(), ThoughtTracker(thought), []
        planned = [*tokenizer.encode("Hm", False) * rng.randrange(60), *compiler.tokens_of(form.closer)]
        while True:
            mask = np.full((1, -(-tokenizer.num_ids // 32)), -1, np.int32)
            grammar.fill_mask(mask, 0)
            bits = np.unpackbits(mask.view(np.uint8), bitorder="little")[: tokenizer.num_ids]
            wanted = planned.pop(0) if tracker.is_inside and planned else EOS_TOKEN_ID
            token = wanted if bits[wanted] else rng.choice(np.flatnonzero(bits).tolist())
            if token == EOS_TOKEN_ID:
                break
            tokens.append(token)
            tracker.add(tokenizer.token_bytes(token))
            assert grammar.advance(token) is None
        text = tokenizer.decode(tokens)
        _, content, _ = read([text], form, None, {}, splits=True, starts_inside=start == "inside")
        assert content in YES_OR_NO.choice and grammar.is_complete, text
        assert tracker.num_inside <= 40 + len(compiler.tokens_of(form.closer))
        thoughts += form.closer in text
    assert {"inside": thoughts == 30, "offered": 0 < thoughts < 30, "over": thoughts == 0}[start]


@pytest.fixture
def splitting(tight, monkeypatch):
    monkeypatch.setattr(
        tight.engine, "options", dataclasses.replace(tight.engine.options, reasoning_parser="auto")
    )
    return tight


def test_a_preempted_sample_keeps_its_place_in_the_thought(splitting):
    params = SamplingParams(n=3, seed=1, max_tokens=30, thinking_token_budget=9, structured_outputs=YES_OR_NO)
    outputs = splitting.chat([HI, HI], params, chat_template=OPENS, use_tqdm=False)
    assert any(output.metrics.num_preemptions for output in outputs)
    closer = splitting.get_tokenizer().encode("</think>")
    for sample, twin in zip(outputs[0].outputs, outputs[1].outputs, strict=True):
        assert sample.token_ids[9 : 9 + len(closer)] == closer and sample.token_ids == twin.token_ids
        assert sample.content in YES_OR_NO.choice and sample.reasoning in sample.text


def test_with_no_parser_the_thought_stays_in_the_text_and_a_grammar_binds_at_once(llm):
    def chat(**fields):
        params = SamplingParams(seed=1, max_tokens=20, **fields)
        return llm.chat(HI, params, chat_template=OPENS, use_tqdm=False)[0].outputs[0]

    assert chat(structured_outputs=YES_OR_NO).text in YES_OR_NO.choice
    sample = chat(thinking_token_budget=2)
    assert re.search("</think>", sample.content) and (sample.content, sample.reasoning) == (sample.text, None)


def test_a_budget_needs_a_chat(llm):
    with pytest.raises(InvalidRequestError, match="thinking_token_budget needs a chat"):
        llm.generate("Hi", SamplingParams(thinking_token_budget=2))
