import itertools
import json
import random

import llguidance
import pytest
import tokenizers

from pagejax.runtime.text.json_schema import enforceable
from pagejax.runtime.text.tool_calls import TOOL_FORMATS, ToolCallParser, detect_tool_format, tool_grammar
from tests.support.tiny import CHAT_TEMPLATE, EOS_TOKEN_ID, write_tiny_checkpoint

WEATHER = '{"name": "weather", "arguments": {"city": "Oslo"}}'
CLOCK = '{"name": "clock", "arguments": {}}'
LLAMA_WEATHER = WEATHER.replace("arguments", "parameters")
OSLO = ("weather", '{"city": "Oslo"}')


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


def parse(format_name, parts, parallel=True):
    parser = ToolCallParser(TOOL_FORMATS[format_name], {"weather", "clock"}, parallel=parallel)
    content, calls = "", []
    for i, part in enumerate(parts):
        for piece in parser.feed(part, final=i == len(parts) - 1):
            if isinstance(piece, str):
                content += piece
            elif piece.name is not None:
                assert piece.index == len(calls)
                calls.append((piece.name, piece.arguments))
            else:
                calls[piece.index] = (calls[piece.index][0], calls[piece.index][1] + piece.arguments)
    assert parser.num_calls == len(calls)
    return content, calls


CALLS = [
    ("hermes", tagged(WEATHER), "", [OSLO]),
    (
        "hermes",
        f"One moment.\n\n{tagged(WEATHER)}\n{tagged(CLOCK)}\n",
        "One moment.",
        [OSLO, ("clock", "{}")],
    ),
    ("hermes", f"{tagged(WEATHER)}\nDone. ", "Done. ", [OSLO]),
    ("hermes", f"<tool_call>{WEATHER}", "", [OSLO]),
    ("hermes", tagged('{"arguments": {"city": "Oslo"}, "name": "weather"}'), "", [OSLO]),
    ("hermes", tagged('{"name": "clock"}'), "", [("clock", "{}")]),
    ("hermes", tagged('{"name":"clock","arguments":{"a":{}},"id":{"b":1}}'), "", [("clock", '{"a":{}}')]),
    ("hermes", tagged(WEATHER[:-1]), "", [OSLO]),
    ("hermes", '<tool_call>\n{"name": "weather", "arguments": {"ci', "", [("weather", '{"ci')]),
    (
        "hermes",
        tagged(r'{"name": "clock", "arguments": {"a": "}\"</tool_call>\\"}}'),
        "",
        [("clock", r'{"a": "}\"</tool_call>\\"}')],
    ),
    ("llama3_json", LLAMA_WEATHER, "", [OSLO]),
    ("llama3_json", f"\n<|python_tag|>{LLAMA_WEATHER}; {CLOCK}", "", [OSLO, ("clock", "{}")]),
    ("llama3_json", '{"type": "function", ' + LLAMA_WEATHER[1:], "", [OSLO]),
]
CONTENT = [
    ("hermes", " Is 1 < 2? <tool_cal \n"),
    ("hermes", "Write <tool_call> first. <tool_call>"),
    ("hermes", tagged('{"name": "unknown", "arguments": {}}')),
    ("hermes", tagged("{'name': 'clock'}")),
    ("hermes", '<tool_call>\n{"name": "wea'),
    ("hermes", WEATHER),
    ("llama3_json", f"Like this: {LLAMA_WEATHER}"),
    ("llama3_json", ' {"name": "clock"} is a name.'),
    ("llama3_json", '{"name": ["clock"], "parameters": {}}'),
    ("llama3_json", "<|python_tag|>print(1)"),
    ("llama3_json", '{"a":' * 2000 + "1" + "}" * 2000),
]


@pytest.mark.parametrize(
    ("format_name", "text", "content", "calls"),
    CALLS + [(name, text, text, []) for name, text in CONTENT],
    ids=lambda value: str(value)[:30],
)
def test_parser_whole_and_by_character(format_name, text, content, calls):
    assert parse(format_name, [text]) == (content, calls)
    assert parse(format_name, [*text, ""]) == (content, calls)


@pytest.mark.parametrize("format_name", TOOL_FORMATS)
def test_how_a_text_is_cut_never_changes_the_result(format_name):
    rng = random.Random(0)
    parts = ["<tool_call>", "</tool_call>", "<|python_tag|>", "<tool", WEATHER, CLOCK, WEATHER[:-3]]
    parts += [tagged(CLOCK), '{"name": "clock"', *'{}"\\<;\n a']
    num_calls = 0
    for _ in range(3000):
        text = "".join(rng.choices(parts, k=rng.randint(1, 8)))
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 30))), len(text)]
        content, calls = parse(format_name, [text])
        assert parse(format_name, [text[a:b] for a, b in itertools.pairwise(cuts)]) == (
            content,
            calls,
        )
        assert calls or content == text
        num_calls += len(calls)
    assert num_calls > 300


def test_arguments_are_passed_on_before_the_call_ends():
    parser = ToolCallParser(TOOL_FORMATS["hermes"], {"weather"})
    start, first = parser.feed('<tool_call>\n{"name": "weather", "arguments": {"ci')
    assert (start.name, first.arguments) == ("weather", '{"ci')


def test_only_the_first_call_is_kept_without_parallel_calls():
    assert parse("hermes", [tagged(WEATHER) + tagged(CLOCK)], parallel=False) == ("", [OSLO])


def test_format_is_read_from_the_template():
    llama = """<|start_header_id|>{{ '{"name": "' + call.name + '", "parameters": ' }}"""
    assert detect_tool_format(CHAT_TEMPLATE) is TOOL_FORMATS["hermes"]
    assert detect_tool_format(llama) is TOOL_FORMATS["llama3_json"]
    assert detect_tool_format("<tool_call>\n<function=name>{{ call.arguments }}") is None


SCHEMAS = {
    "weather": {
        "type": "object",
        "properties": {"city": {"$ref": "#/$defs/city"}},
        "required": ["city"],
        "$defs": {"city": {"enum": ["Oslo"]}},
    },
    "clock": {"type": "object", "additionalProperties": False},
}


@pytest.fixture(scope="module", params=[False, True], ids=["markers as text", "markers as tokens"])
def accepts(request, tmp_path_factory):
    folder = write_tiny_checkpoint(tmp_path_factory.mktemp("tokenizer"))
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    markers = ["<tool_call>", "</tool_call>", "<think>", "</think>"] if request.param else []
    tokenizer.add_tokens(markers)  # as Qwen has them
    token_ids = {marker: tokenizer.token_to_id(marker) for marker in markers}
    vocabulary = llguidance.LLTokenizer(tokenizer.to_str(), eos_token=EOS_TOKEN_ID)

    def accepts(format_name, text, parallel=True, **options):
        schemas = {name: enforceable(schema, strict=True, field=name) for name, schema in SCHEMAS.items()}
        grammar = tool_grammar(TOOL_FORMATS[format_name], schemas, token_ids, parallel=parallel, **options)
        matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens(tokenizer.encode(text).ids) and matcher.is_accepting()

    return accepts


def test_grammar_forces_valid_calls(accepts):
    two = f"{tagged(WEATHER)}\n{tagged(CLOCK)}"
    assert accepts("hermes", two)
    assert accepts("hermes", tagged(WEATHER), parallel=False)
    assert not accepts("hermes", two, parallel=False)
    assert accepts("llama3_json", LLAMA_WEATHER)
    for format_name, call in (("hermes", tagged(WEATHER)), ("llama3_json", LLAMA_WEATHER)):
        for text in ("", "Hello", call.replace("Oslo", "Rome"), call.replace("weather", "clock")):
            assert not accepts(format_name, text)


def test_grammar_leaves_a_choice_between_text_and_valid_calls(accepts):
    for text in (
        "Hello",
        tagged(WEATHER),
        f"<think>Hm.</think>\n\nWait.\n{tagged(WEATHER)}\n{tagged(CLOCK)}",
    ):
        assert accepts("hermes", text, or_text=True)
    assert not accepts("hermes", "Wait. " + tagged(WEATHER.replace("Oslo", "Rome")), or_text=True)
    assert accepts("llama3_json", "Hello {}", or_text=True)
    assert not accepts("llama3_json", LLAMA_WEATHER.replace("Oslo", "Rome"), or_text=True)


def test_grammar_leaves_a_choice_between_a_schema_and_valid_calls(accepts):
    schema = enforceable(
        {"type": "object", "properties": {"name": {"type": "integer"}}}, strict=True, field=""
    )
    for format_name, call in (("hermes", tagged(WEATHER)), ("llama3_json", LLAMA_WEATHER)):
        assert accepts(format_name, call, or_schema=schema)
        assert accepts(format_name, json.dumps({"name": 1}), or_schema=schema)
        assert not accepts(format_name, "Hello", or_schema=schema)
