"""Compiling grammars: every kind of tokenizer, the cache, and the limit on size."""

import json
import pickle
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import llguidance
import pytest
from tokenizers import normalizers

from pagejax import InvalidRequestError, SamplingParams, StructuredOutputsParams
from pagejax.runtime.text.detokenizer import Detokenizer
from pagejax.runtime.text.grammar import GeneratedGrammar, GrammarCompiler
from pagejax.runtime.text.json_schema import MAX_GRAMMAR_CHARS
from pagejax.runtime.text.tokenizer import Tokenizer
from tests.runtime.text.vocabularies import (
    BOS,
    EOS,
    KINDS,
    accepts,
    allowed_ids,
    byte_level,
    compiler_of,
    spell,
    tokenizer_of,
    write_backend,
)

YES_OR_NO = StructuredOutputsParams(choice=["yes", "no"])


def sample(compiler, tokenizer, constraint, vocab_size, rng):
    grammar = compiler.compile(constraint)
    detokenizer = Detokenizer(tokenizer, tokenizer.encode("hi"), SamplingParams())
    while (token := rng.choice(allowed_ids(grammar, vocab_size))) != EOS:
        assert grammar.advance(token) is None
        detokenizer.add(token, may_stop=True)
    detokenizer.flush()
    return detokenizer.text


@pytest.mark.parametrize("kind", KINDS)
def test_the_text_of_allowed_tokens_fits_the_constraint(kind):
    tokenizer, rng = tokenizer_of(kind), random.Random(kind)
    for constraint, pattern in [
        ({"regex": "hi the [^\ufffd]{3}🎉"}, "hi the [^\ufffd]{3}🎉"),
        ({"choice": ["the world", " a", "你好"]}, "the world| a|你好"),
        ({"choice": ["<think>[INST]▁"]}, r"<think>\[INST\]▁"),
        ({"json": {"type": "array", "items": {"const": "a"}, "minItems": 2, "maxItems": 2}}, r'\["a", "a"\]'),
    ]:
        for _ in range(20):
            params = StructuredOutputsParams(**constraint)
            assert re.fullmatch(pattern, sample(compiler_of(kind), tokenizer, params, tokenizer.num_ids, rng))


@pytest.mark.parametrize("kind", ["byte_level", "llama2", "gemma"])
def test_forced_text_comes_in_the_usual_tokens(kind):
    tokenizer = tokenizer_of(kind)
    grammar = compiler_of(kind).compile(StructuredOutputsParams(choice=["café world, a"]))
    for spelled in tokenizer.encode("hi\ncafé world", False)[len(tokenizer.encode("hi\n", False)) :]:
        assert allowed_ids(grammar, tokenizer.num_ids) == [spelled]
        grammar.advance(spelled)


def test_forced_text_is_not_normalised(tmp_path):
    backend = byte_level()
    backend.normalizer = normalizers.NFC()  # as Qwen's
    tokenizer, size = Tokenizer(write_backend(tmp_path, backend)), backend.get_vocab_size()
    compiler, constraint = (
        GrammarCompiler(tokenizer, size, [EOS]),
        StructuredOutputsParams(regex="cafe\u0301 a"),
    )
    assert sample(compiler, tokenizer, constraint, size, random.Random(0)) == "cafe\u0301 a"


@pytest.mark.parametrize("excess", [-40, 1, 40])
def test_the_tokenizer_and_the_model_may_differ_in_size(tmp_path, excess):
    backend = byte_level()
    backend.add_special_tokens([f"<pad {i}>" for i in range(-backend.get_vocab_size() % 32 + 64 + excess)])
    tokenizer = Tokenizer(write_backend(tmp_path, backend))
    vocab_size = tokenizer.num_ids - excess  # a whole number of the mask's words
    compiler = GrammarCompiler(tokenizer, vocab_size, [EOS])
    assert {sample(compiler, tokenizer, YES_OR_NO, vocab_size, random.Random(i)) for i in range(9)} == {
        "yes",
        "no",
    }
    anything = compiler.compile(StructuredOutputsParams(regex=".*"))
    assert max(allowed_ids(anything, vocab_size)) < tokenizer.num_ids


def test_an_eos_token_that_is_ordinary_text_comes_only_at_the_end():
    tokenizer, (stop,) = tokenizer_of("byte_level"), spell("byte_level", "#")
    compiler = GrammarCompiler(tokenizer, tokenizer.num_ids, [EOS, stop])
    grammar, may_stop = compiler.compile(StructuredOutputsParams(json={"type": "string"})), []
    for token in spell("byte_level", '"a"'):
        assert grammar.advance(token) is None
        may_stop.append(stop in allowed_ids(grammar, tokenizer.num_ids))
    assert may_stop == [False, False, True]


def test_each_compile_starts_afresh_and_knows_when_it_is_complete():
    constraint = StructuredOutputsParams(regex="ab+")
    first, states = compiler_of("tekken").compile(constraint), []
    for token in [*spell("tekken", "abb"), BOS]:
        states.append((first.advance(token) is None, first.is_complete))
    assert states == [(True, False), (True, True), (True, True), (False, False)]
    second = compiler_of("tekken").compile(constraint)
    assert (second.error, second.is_complete) == (None, False)
    assert allowed_ids(second, 300) == spell("tekken", "a")


def test_a_slow_compile_holds_up_no_other_and_is_not_repeated(monkeypatch):
    compiler = GrammarCompiler(tokenizer_of("tekken"), 300, [EOS])
    started, release, compiled, real = threading.Event(), threading.Event(), [], llguidance.LLMatcher

    def matcher(vocabulary, definition, **options):
        compiled.append(definition)
        if "slow" in definition:
            started.set()
            assert release.wait(30)
        return real(vocabulary, definition, **options)

    monkeypatch.setattr(llguidance, "LLMatcher", matcher)
    compiler.compile(YES_OR_NO)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(compiler.compile, StructuredOutputsParams(regex="slow"))
        assert started.wait(30)
        compiler.compile(StructuredOutputsParams(choice=("yes", "no")))
        release.set()
        assert slow.result().error is None
    assert len(compiled) == 2
    for number in range(300):
        compiler.compile(StructuredOutputsParams(regex=str(number)))
    compiler.compile(YES_OR_NO)
    assert len(compiled) == 303  # the cache is bounded


def described(size):
    return {"description": ("é\n🎉" * size)[: size - len('{"description":""}')]}


SIZED = {
    "schema": lambda size: {"json": described(size)},
    "escaped_schema": lambda size: {"json": json.dumps(described(size), separators=(",", ":"))},
    "regex": lambda size: {"regex": "[" + "é" * (size - 2) + "]"},
    "grammar": lambda size: {"grammar": 'start: "a" //'.ljust(size, "é")},
    "choice": lambda size: {"choice": ['é"'] * (size // 2) + ["a"] * (size % 2)},
}


@pytest.mark.parametrize("name", SIZED)
def test_the_limit_counts_the_users_characters_exactly(name):
    compile_grammar = compiler_of("tekken").compile
    assert compile_grammar(StructuredOutputsParams(**SIZED[name](MAX_GRAMMAR_CHARS))).error is None
    with pytest.raises(InvalidRequestError, match="has 100001 characters, and the limit is 100000"):
        compile_grammar(StructuredOutputsParams(**SIZED[name](MAX_GRAMMAR_CHARS + 1)))


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({"json": {"$ref": "#"}}, "no token of this model can satisfy it"),
        ({"grammar": "start: start"}, "no token of this model can satisfy it"),
        ({"json": StructuredOutputsParams}, "must be a JSON Schema"),
    ],
)
def test_a_refusal_gives_its_cause_in_a_sentence(constraint, cause):
    with pytest.raises(InvalidRequestError, match=cause) as refused:
        compiler_of("tekken").compile(StructuredOutputsParams(**constraint))
    assert "\n" not in str(refused.value)


def test_a_generated_grammar_has_no_limit_of_its_own():
    lark = GeneratedGrammar("start: %json " + json.dumps(described(MAX_GRAMMAR_CHARS)))
    assert accepts(pickle.loads(pickle.dumps(StructuredOutputsParams(grammar=lark))), "1")


def test_strict_is_no_constraint_by_itself():
    with pytest.raises(
        InvalidRequestError, match="exactly one of json, json_object, regex, choice, grammar;"
    ):
        StructuredOutputsParams(strict=True)
    assert accepts(StructuredOutputsParams(json_object=True, strict=True), '{"a": [1]}')
