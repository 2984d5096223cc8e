import json
import random
import re

import pytest

from pagejax.runtime.text.answers.formats import THINK, THOUGHT_FORMATS, TOOL_FORMATS, find_format
from pagejax.runtime.text.answers.reader import AnswerReader
from tests.runtime.text.answers.reading import HARMONY, cut, label, read, tool_format
from tests.support.tiny import CHAT_TEMPLATE

WEATHER = '{"name": "weather", "arguments": {"city": "Oslo"}}'
CLOCK = '{"name": "clock", "arguments": {}}'
LLAMA_WEATHER = WEATHER.replace("arguments", "parameters")
OSLO = ("weather", '{"city": "Oslo"}')
BOTH = [OSLO, ("clock", "{}")]
SCHEMAS = {"weather": {"properties": {"city": {"type": "string"}}}, "clock": {}}


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


def parse(format_name, parts, **options):
    return read(parts, None, tool_format(format_name), SCHEMAS, **options)[1:]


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
def test_whole_and_by_character(format_name, text, content, calls):
    assert parse(format_name, [text]) == (content, calls)
    assert parse(format_name, [*text, ""]) == (content, calls)


# A parser's name, signs of its variant, and how such a model calls the weather and then the clock.
ANSWERS = [
    ("hermes", "", f"{tagged(WEATHER)}\n{tagged(CLOCK)}"),
    ("llama3_json", "", f"{LLAMA_WEATHER}; {CLOCK}"),
    (
        "qwen3_coder",
        "",
        tagged("<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>")
        + tagged("<function=clock>\n</function>"),
    ),
    (
        "qwen3_xml",
        "",
        tagged("<function=weather>\n<parameter=city>\nOslo\n</function>") + tagged("<function=clock>"),
    ),
    (
        "glm45",
        "",
        "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>\n"
        "<tool_call>clock\n</tool_call>",
    ),
    (
        "glm47",
        "</arg_key><arg_value>",
        "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call><tool_call>clock</tool_call>",
    ),
    (
        "mistral",
        "[TOOL_CALLS][ARGS]",
        '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}[TOOL_CALLS]clock[CALL_ID]a1[ARGS]{}',
    ),
    ("mistral", "[TOOL_CALLS]", f'[TOOL_CALLS] [{WEATHER[:-1]}, "id": "abcdefghi"}}, {CLOCK}]'),
    (
        "deepseek_v3",
        "",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n"
        '{"city": "Oslo"}\n```'
        "<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>clock\n```json\n{}\n```"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "deepseek_v31",
        "",
        '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{"city": "Oslo"}<｜tool▁call▁end｜>'
        "<｜tool▁call▁begin｜>clock<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "kimi_k2",
        "",
        "<|tool_calls_section_begin|> <|tool_call_begin|> functions.weather:0 <|tool_call_argument_begin|> "
        '{"city": "Oslo"} <|tool_call_end|><|tool_call_begin|>functions.clock:11<|tool_call_argument_begin|>'
        "{}<|tool_call_end|><|tool_calls_section_end|>",
    ),
    (
        "gemma4",
        "",
        '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_call>call:clock{}<tool_call|>',
    ),
    ("olmo3", "", '<function_calls>weather(city="Oslo")\nclock()</function_calls>'),
    ("pythonic", "", "[weather(city='Oslo'), clock()]"),
    ("phi4_mini_json", "", f"functools[{WEATHER}, {CLOCK}]"),
    (
        "openai",
        "",
        '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}<|end|>'
        "<|start|>assistant to=functions.clock<|channel|>commentary json<|message|>{}",
    ),
]
by_answer = pytest.mark.parametrize(("name", "signs", "text"), ANSWERS, ids=[each[0] for each in ANSWERS])


def test_every_format_has_an_answer_here():
    assert {tool_format(name, signs) for name, signs, _ in ANSWERS} == set(TOOL_FORMATS)


@by_answer
def test_calls_count_after_a_thought_and_not_inside_one(name, signs, text):
    tools, thought = tool_format(name, signs), HARMONY if name == "openai" else THINK
    musing = "Perhaps " + text.partition(thought.closer)[0]
    written = f"{thought.opener}\n{musing}\n{thought.closer}"
    assert read([f"{written}\n\n{text}"], thought, tools, SCHEMAS, splits=True) == (musing, "", BOTH)
    assert read([f"{written}\n\n{text}"], thought, tools, SCHEMAS) == ("", written, BOTH)
    assert read([musing], thought, tools, SCHEMAS, starts_inside=True) == ("", musing, [])
    assert read([text], thought, tools, SCHEMAS, parallel=False)[2] == [OSLO]
    assert read([text], thought, tools, {"other": {}})[2] == []


@by_answer
def test_how_a_text_is_cut_never_changes_the_events(name, signs, text):
    rng, tools, num_calls = random.Random(0), tool_format(name, signs), 0
    pieces = [*re.split(r"(?=[<\[{\n])", text), *'{}()"\\<;\n a']
    for _ in range(300):
        thought = HARMONY if name == "openai" else rng.choice(THOUGHT_FORMATS)
        parts = [text, text[: rng.randrange(len(text))], thought.opener, thought.closer, *thought.leads]
        whole = "".join(rng.choice(rng.choice([parts, pieces])) for _ in range(rng.randint(1, 7)))
        options = {"splits": rng.random() < 0.5, "starts_inside": rng.random() < 0.2}
        events = read([whole], thought, tools, SCHEMAS, **options)
        assert read(cut(rng, whole), thought, tools, SCHEMAS, **options) == events, whole
        assert events[2] or options["splits"] or thought.leads or events[1] == whole
        num_calls += len(events[2])
    assert num_calls > 20


@pytest.mark.parametrize(
    ("text", "starts_inside", "expected"),
    [
        ("<think>\nHm.\n</think>\n\nYes.", False, ("Hm.", "Yes.")),
        ("\n<think></think>Yes. ", False, ("", "Yes. ")),
        ("Hm.</think>Yes.", True, ("Hm.", "Yes.")),
        ("<think>Hm.</think>Yes.", True, ("Hm.", "Yes.")),
        ("Hm, </thin", True, ("Hm, </thin", "")),
        (" Write <think> and </think>.", False, ("", " Write <think> and </think>.")),
        ("<thin", False, ("", "<thin")),
    ],
)
def test_a_thought_is_split_off_only_at_the_start(text, starts_inside, expected):
    for parts in ([text], [*text, ""]):
        assert read(parts, THINK, None, {}, splits=True, starts_inside=starts_inside)[:2] == expected


def test_the_channels_of_harmony():
    again = "<|end|><|start|>assistant"
    text = f"<|channel|>analysis<|message|>Hm.{again}<|channel|>commentary<|message|>Wait.{again}"
    text += "<|channel|>final <|constrain|>json<|message|>{}"
    assert read([*text], HARMONY, tool_format("openai"), SCHEMAS, splits=True) == ("Hm.", "Wait.{}", [])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, ' 12\n\t"a" \\\n', ' 12\n\t"a" \\\n'),
        ({"type": "string"}, "", ""),
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "many", "many"),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"$ref": "#/$defs/code"}, "007", "007"),
        ({"$ref": "#/$defs/circle"}, "7", 7),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, '"quoted"', '"quoted"'),
    ],
)
def test_a_value_without_quotes_takes_its_type_from_the_schema(schema, written, value):
    root = {
        "properties": {"x": schema},
        "$defs": {"code": {"type": "string"}, "circle": {"$ref": "#/$defs/circle"}},
    }
    text = tagged(f"<function=f>\n<parameter=x>\n{written}\n</parameter>\n</function>")
    [(_, arguments)] = read([*text], None, tool_format("qwen3_coder"), {"f": root})[2]
    assert json.loads(arguments) == {"x": value}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>\n{"name": "weather", "arguments": {"city": "Os'),
        ("qwen3_coder", "<tool_call>\n<function=weather>\n<parameter=city>\nOs"),
        ("gemma4", '<|tool_call>call:weather{city:<|"|>Os'),
    ],
)
def test_arguments_are_passed_on_as_they_come_and_stay_incomplete_if_cut_off(name, text):
    reader = AnswerReader(None, tool_format(name), SCHEMAS)
    start, *pieces = reader.feed(text, final=False)
    assert (start.name, "".join(piece.arguments for piece in pieces)) == ("weather", '{"city": "Os')
    assert reader.feed("", final=True) == []


@pytest.mark.parametrize("each", [each for each in TOOL_FORMATS if each.signs], ids=label)
def test_no_format_hides_another(each):
    assert tool_format("auto", " ".join(each.signs)) is each


def test_a_plain_template_has_no_format():
    assert tool_format("auto", CHAT_TEMPLATE) is tool_format("hermes")
    assert (
        tool_format("auto", "{{ messages }}") is None is find_format(THOUGHT_FORMATS, "auto", CHAT_TEMPLATE)
    )
