"""What a chat template is given, and what grammar tools get. The expected values are vLLM's."""

import json

import pydantic
import pytest

from pagejax import SamplingParams, StructuredOutputsParams
from pagejax.errors import InvalidRequestError
from pagejax.runtime.text.chat import Chat, ChatFormat
from pagejax.runtime.text.conversation import reads_parts, template_messages, template_tool
from pagejax.runtime.text.grammar import GrammarCompiler
from pagejax.runtime.text.tokenizer import Tokenizer
from tests.runtime.text.vocabularies import tokenizer_of
from tests.support.tiny import EOS_TOKEN_ID

HELLO = [{"role": "user", "content": "Hello"}]
PARTS_TEMPLATE = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
MACRO = "{% macro show(x, y) %}{% for p in y %}{% endfor %}{% endmacro %}"


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def turn(role="user", template="", **fields):
    return template_messages([{"role": role, **fields}], template)[0]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (PARTS_TEMPLATE, True),
        ("{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}{% endfor %}{% endfor %}", False),
        ("{% set a = messages[1:] %}{% set b = a %}" + PARTS_TEMPLATE.replace("messages", "b"), True),
        ("{% set s = namespace(a=messages) %}" + PARTS_TEMPLATE.replace("messages", "s.a"), True),
        (PARTS_TEMPLATE.replace("messages", "documents"), False),
        (PARTS_TEMPLATE.replace("m.content", "m['content'] | selectattr('text')"), True),
        (PARTS_TEMPLATE.replace("{{ p.text }}", "{%- generation %}{% break %}{% endgeneration -%}"), True),
        ("{% for p in content %}{% endfor %}", True),
        (MACRO + "{% for m in messages %}{{ show(1, m.content) }}{% endfor %}", True),
        (MACRO + "{% for m in messages %}{{ show(y=m.content) }}{% endfor %}", True),
        (MACRO + "{% for m in messages %}{{ show(m.content, m.tool_calls) }}{% endfor %}", False),
        ("{% for", False),
    ],
)
def test_a_template_reads_parts_if_it_loops_over_content(template, expected):
    assert reads_parts(template) is expected


@pytest.mark.parametrize(
    ("content", "joined", "as_parts"),
    [
        ("hi", "hi", ["hi"]),
        (parts("hi"), "hi", ["hi"]),
        (parts("a", "", "b"), "a\nb", ["a", "", "b"]),
        (["a", {"type": "output_text", "text": "b"}, {"type": "refusal", "refusal": "c"}], "a\nb\nc", "abc"),
        (None, "", []),
        ([], "", []),
    ],
)
def test_content_takes_the_form_that_the_template_reads(content, joined, as_parts):
    assert turn(content=content)["content"] == joined
    assert turn(template=PARTS_TEMPLATE, content=content)["content"] == parts(*as_parts)
    assert turn("tool", PARTS_TEMPLATE, content=content)["content"] == joined


@pytest.mark.parametrize(
    ("given", "parsed"),
    [('{"a": 1}', {"a": 1}), ({"a": 1}, {"a": 1}), ("", {}), (None, {}), ("[1]", {}), ("{oops", {})],
)
def test_a_calls_arguments_are_an_object(given, parsed):
    calls = [{"index": 0, "function": {"arguments": given, "name": "f"}, "id": "1"}]
    expected = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": parsed}}]
    assert json.dumps(turn("assistant", tool_calls=calls)["tool_calls"]) == json.dumps(expected)
    assert calls[0]["function"]["arguments"] == given


def test_an_assistants_turn():
    assert turn("assistant", tool_calls=[], name=None) == {"role": "assistant", "content": ""}
    assert turn("assistant", refusal="No.")["content"] == "No."
    for key in ("reasoning", "reasoning_content"):
        thought = turn("assistant", **{key: "Hm."})
        assert thought["reasoning"] == thought["reasoning_content"] == "Hm."


def test_a_developer_becomes_the_one_system_turn_unless_the_template_knows_the_role():
    system, developer = {"role": "system", "content": "A"}, {"role": "developer", "content": "B"}
    messages = [system, *HELLO, developer]
    assert template_messages(messages, "{# for developers #}") == [system | {"content": "A\n\nB"}, *HELLO]
    assert template_messages(messages, "{{ role == 'developer' }}") == messages
    assert template_messages([*HELLO, system], "") == [*HELLO, system]


def test_what_openai_does_not_have_reaches_the_template():
    messages = [
        {"role": "critic", "content": "Hi", "mood": 3},
        {"role": "assistant", "content": "", "tool_calls": [{"name": "f", "arguments": {"a": 1}}]},
        {"role": "ipython", "content": {"degrees": 3}},
        {"role": "tool", "content": [{"type": "city", "name": "Oslo"}]},
    ]
    assert template_messages(messages, "") == messages


def test_a_tools_keys_have_one_order():
    tool = template_tool({"function": {"return": 1, "strict": None, "name": "f"}}, "")
    function = {"name": "f", "description": None, "parameters": None, "return": 1}
    assert json.dumps(tool) == json.dumps({"type": "function", "function": function})


@pytest.mark.parametrize(
    ("messages", "field"),
    [
        ("Hi", "messages"),
        (HELLO[0], "messages"),
        ([*HELLO, {"content": "Hi"}], "messages[1]"),
        ([{"role": "user", "content": parts("Hi")[0]}], "messages[0].content"),
        ([{"role": "user", "content": [{"type": "text"}]}], "messages[0].content"),
        ([{"role": "tool", "content": [{"type": "image_url", "image_url": {}}]}], "messages[0].content"),
        ([{"role": "assistant", "tool_calls": "f"}], "messages[0].tool_calls"),
    ],
)
def test_a_bad_conversation_is_refused_with_its_place(messages, field):
    with pytest.raises(InvalidRequestError) as refused:
        template_messages(messages, "")
    assert refused.value.field == field and field in str(refused.value)


@pytest.fixture(scope="module")
def accepts(folder):
    """Whether a forced call of the first of some functions may have these arguments."""
    tokenizer = Tokenizer(folder)
    compiler = GrammarCompiler(tokenizer, 512, [EOS_TOKEN_ID])

    def accepts(arguments, *schemas, **sampling):
        tools = [{"function": {"name": f"f{i}", "parameters": schema}} for i, schema in enumerate(schemas)]
        chat = Chat(messages=HELLO, tools=tools, tool_choice="required")
        params = ChatFormat(tokenizer, "tiny").prepare(chat, None).bind(SamplingParams(**sampling)).params
        grammar = compiler.compile(params.structured_outputs)
        text = f"<tool_call>\n{json.dumps({'name': 'f0', 'arguments': arguments})}\n</tool_call>"
        return not any(map(grammar.advance, tokenizer.encode(text))) and grammar.is_complete

    return accepts


class Tree(pydantic.BaseModel):
    children: list["Tree"]


def test_each_tool_resolves_references_in_its_own_definitions(accepts):
    def schema(value):
        return {"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"const": value}}}

    assert accepts({"a": 1}, schema(1), schema(2)) and not accepts({"a": 2}, schema(1), schema(2))
    assert accepts({"children": [{"children": []}]}, Tree.model_json_schema())
    assert not accepts({"children": [{}]}, Tree.model_json_schema())


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("tools", iter([]), "must be a list"),
        ("tools", [{"function": {"name": "get weather"}}], "the name 'get weather'"),
        ("add_generation_prompt", "yes", "True or False"),
        ("continue_final_message", "false", "True or False"),
        ("parallel_tool_calls", "false", "True or False"),
        ("chat_template_kwargs", 5, "must be a dict"),
    ],
)
def test_a_bad_argument_of_a_chat_is_named(field, value, cause):
    with pytest.raises(InvalidRequestError, match=cause) as refused:
        ChatFormat(tokenizer_of("byte_level"), "tiny").prepare(Chat(messages=HELLO, **{field: value}), None)
    assert refused.value.field == field


def test_unlisted_arguments_are_refused_unless_the_schema_may_need_them(accepts):
    listed = {"properties": {"a": {}}}
    assert accepts({"a": 1}, listed) and not accepts({"a": 1, "b": 2}, listed)
    for more in ({"required": ["b"]}, {"allOf": [{"properties": {"b": {}}}]}, {"additionalProperties": True}):
        assert accepts({"a": 1, "b": 2}, listed | more)


def test_the_size_limit_is_on_each_schema_as_it_was_sent(accepts):
    def schema(num_chars):
        return {
            "properties": {},
            "description": "字" * (num_chars - len('{"properties":{},"description":""}')),
        }

    assert accepts({}, schema(100_000), schema(100_000))
    with pytest.raises(InvalidRequestError, match=r"f0.* 100001 characters") as refused:
        accepts({}, schema(100_001))
    assert refused.value.field == "tools"


@pytest.mark.parametrize("constraint", [{"regex": "a"}, {"json": "{"}, {"json": "[]"}])
def test_with_tools_an_answers_constraint_must_be_a_schema(accepts, constraint):
    with pytest.raises(InvalidRequestError, match="structured_outputs"):
        accepts({}, {}, structured_outputs=StructuredOutputsParams(**constraint))
