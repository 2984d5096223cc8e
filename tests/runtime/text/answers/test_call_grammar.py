"""Whatever a format's grammar lets a model write, the reader turns into calls that satisfy their schemas."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest
import tokenizers

from pagejax import InvalidRequestError, SamplingParams, StructuredOutputsParams
from pagejax.runtime.text.answers.formats import TOOL_FORMATS
from pagejax.runtime.text.answers.tool_use import ToolUse
from pagejax.runtime.text.grammar import GrammarCompiler
from pagejax.runtime.text.tokenizer import Tokenizer
from tests.runtime.text.answers.reading import HARMONY, label, read, tool_format
from tests.runtime.text.answers.test_reader import ANSWERS, CLOCK, LLAMA_WEATHER, WEATHER, tagged
from tests.support.tiny import EOS_TOKEN_ID, write_tiny_checkpoint

SHORT = {"type": "string", "maxLength": 3}
PLACE = {
    "type": "object",
    "properties": {"z": {"type": "boolean"}, "a": SHORT, "in": {"$ref": "#/$defs/place"}},
    "required": ["z"],
    "additionalProperties": False,
}
RICH = {
    "type": "object",
    "properties": {
        "note": {"anyOf": [SHORT, {"type": "null"}]},
        "unit": {"enum": ["C", "F", 7]},
        "code": {"type": "string", "pattern": r"^[a-c]\d/$"},
        "days": {"type": "integer", "minimum": 1, "maximum": 20},
        "places": {"type": "array", "items": {"$ref": "#/$defs/place"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["code", "places"],
    "$defs": {"place": PLACE},
}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}


def tools(strict=True, **schemas):
    return [
        {"function": {"name": name, "parameters": each, "strict": strict}} for name, each in schemas.items()
    ]


class Vocabulary:
    def __init__(self, folder, has_markers):
        if has_markers:
            backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
            markers = re.findall(r"</?[^<>=\s]+>|\[[A-Z_]+\]", repr(TOOL_FORMATS) + repr(HARMONY))
            backend.add_special_tokens(sorted(set(markers) - {"</function>", "</parameter>"}))
            backend.save(str(folder / "tokenizer.json"))
        self.tokenizer = Tokenizer(folder)
        self.compiler = GrammarCompiler(self.tokenizer, self.tokenizer.num_ids, [EOS_TOKEN_ID])

    def grammar(self, calls, given, choice="required", parallel=True, **constraint):
        params = SamplingParams(
            structured_outputs=StructuredOutputsParams(**constraint) if constraint else None
        )
        lead = HARMONY.leads[0] if calls.names == ("openai",) else ""
        params = ToolUse(calls, given, choice, parallel).constrain(params, self.tokenizer.marker_ids, lead)
        return self.compiler.compile(params.structured_outputs)

    def accepts(self, grammar, text):
        grammar = grammar.copy()
        tokens = self.tokenizer.encode(text, add_special_tokens=False)
        return all(grammar.advance(token) is None for token in tokens) and grammar.is_complete

    def random_text(self, rng, grammar):
        grammar, tokens = grammar.copy(), []
        while not grammar.is_complete or rng.random() < 0.5:
            mask = np.zeros((1, -(-self.tokenizer.num_ids // 32)), np.int32)
            grammar.fill_mask(mask, 0)
            allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()
            if (token := rng.choice(allowed)) == EOS_TOKEN_ID:
                break
            tokens.append(token)
            assert grammar.advance(token) is None, self.tokenizer.decode(tokens)
        assert grammar.is_complete, grammar.error
        return self.tokenizer.decode(tokens)


@pytest.fixture(scope="module", params=[False, True], ids=["markers as text", "markers as tokens"])
def vocabulary(request, tmp_path_factory):
    return Vocabulary(write_tiny_checkpoint(tmp_path_factory.mktemp("tokenizer")), request.param)


@pytest.mark.parametrize("calls", TOOL_FORMATS, ids=label)
def test_every_way_through_the_grammar_is_read_as_valid_calls(vocabulary, calls):
    rng, schemas = random.Random(0), {"rich": RICH, "rich2": {"type": "object", "properties": {}}}
    grammar, seen = vocabulary.grammar(calls, tools(**schemas)), set()
    for _ in range(25):
        text = vocabulary.random_text(rng, grammar)
        _, content, found = read([text], None, calls, schemas)
        assert found and not content, text
        for name, arguments in found:
            jsonschema.validate(json.loads(arguments), schemas[name] | {"additionalProperties": False})
            seen |= {name, *json.loads(arguments)}
    assert seen == {*schemas, *RICH["properties"]}


LOOSE = ("llama3_json", "qwen3_xml", "mistral", "kimi_k2", "pythonic", "openai")  # in ANSWERS, on purpose


@pytest.mark.parametrize(("name", "signs", "text"), [each for each in ANSWERS if each[0] not in LOOSE])
def test_the_grammar_takes_what_models_write_and_only_valid_calls(vocabulary, name, signs, text):
    calls, given = tool_format(name, signs), tools(weather=CITY, clock={})
    text = text.replace("</tool_call><tool_call>\n<function", "</tool_call>\n<tool_call>\n<function")
    forced, free = vocabulary.grammar(calls, given), vocabulary.grammar(calls, given, "auto")
    assert vocabulary.accepts(forced, text) and not vocabulary.accepts(forced, f"Wait. {text}")
    assert not vocabulary.accepts(vocabulary.grammar(calls, given, parallel=False), text)
    assert all(vocabulary.accepts(free, each) for each in (text, f"Wait, 1 < 2. {text}", "Hello"))
    assert not vocabulary.accepts(free, f"Wait. {text}".replace("Oslo", "Rome"))


def test_a_call_that_is_a_whole_answer_leaves_room_for_text_or_json(vocabulary):
    given, schema = tools(weather=CITY), {"type": "object", "properties": {"name": {"type": "integer"}}}
    free = vocabulary.grammar(tool_format("llama3_json"), given, "auto")
    assert vocabulary.accepts(free, "Hello {}") and vocabulary.accepts(free, LLAMA_WEATHER)
    assert not vocabulary.accepts(free, LLAMA_WEATHER.replace("Oslo", "Rome"))
    harmony = '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}'
    for name, call in (("hermes", tagged(WEATHER)), ("llama3_json", LLAMA_WEATHER), ("openai", harmony)):
        grammar, lead = vocabulary.grammar(tool_format(name), given, "auto", json=schema), ""
        if name == "openai":
            lead = HARMONY.leads[0]
            assert vocabulary.accepts(vocabulary.grammar(tool_format(name), given, "auto"), f"{lead}Hello")
        assert vocabulary.accepts(grammar, call) and vocabulary.accepts(grammar, lead + '{"name": 1}')
        assert not vocabulary.accepts(grammar, f"{lead}Hello")


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_the_allowed_tools_can_be_called(vocabulary, mode):
    choice = {"allowed_tools": {"mode": mode, "tools": [{"function": {"name": "clock"}}]}}
    grammar = vocabulary.grammar(tool_format("hermes"), tools(False, weather=CITY, clock={}), choice)
    assert vocabulary.accepts(grammar, tagged(CLOCK)) and not vocabulary.accepts(grammar, tagged(WEATHER))
    assert vocabulary.accepts(grammar, "Hello") == (mode == "auto")


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4", "olmo3"])
def test_a_function_that_is_not_strict_takes_any_arguments(vocabulary, name):
    text = {
        "qwen3_coder": tagged("<function=open>\n<parameter=x>\n[1, <b>\n\n</parameter>\n</function>"),
        "gemma4": '<|tool_call>call:open{x:[1.5,{y:<|"|>}<|"|>}],z:null}<tool_call|>',
        "olmo3": '<function_calls>open(x=[1.5, ")"], from=null)</function_calls>',
    }[name]
    grammar = vocabulary.grammar(tool_format(name), tools(weather=CITY) + tools(False, open=CITY), "auto")
    assert vocabulary.accepts(grammar, text)
    assert json.loads(read([text], None, tool_format(name), {"open": {}})[2][0][1])["x"]


def test_what_a_format_cannot_enforce_is_refused_if_strict(vocabulary):
    dated = {"type": "object", "properties": {"day": {"type": "string", "format": "date"}}}
    vocabulary.grammar(tool_format("hermes"), tools(plan=dated))
    vocabulary.grammar(tool_format("glm45"), tools(False, plan=dated))
    with pytest.raises(InvalidRequestError, match=r"function plan\) is strict.*format"):
        vocabulary.grammar(tool_format("glm45"), tools(plan=dated))
