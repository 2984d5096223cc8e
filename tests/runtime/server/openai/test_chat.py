import enum
import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.servers import call, rendered
from tests.support.tiny import EOS_TOKEN_ID

HELLO = [{"role": "user", "content": "Hello"}]
PROMPT = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"


class Unit(enum.Enum):
    CELSIUS = "C"
    KELVIN = "K"


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Zürich"]
    unit: Unit
    days: int = pydantic.Field(ge=1, le=9)


WEATHER_TOOL = {
    "type": "function",
    "function": {"name": "weather", "parameters": Weather.model_json_schema()},
}
TOOLS = [WEATHER_TOOL, {"type": "function", "function": {"name": "clock"}}]


@pytest.fixture
def chat(client):
    def chat(messages=HELLO, *, stream=False, **fields):
        body = {"temperature": 0, "max_tokens": 300, **fields}
        return client.chat.completions.create(model="tiny", messages=messages, stream=stream, extra_body=body)

    return chat


def test_chat_is_a_completion_of_the_template(server, chat):
    expected = call(server, "/v1/completions", {"prompt": PROMPT, "temperature": 0, "max_tokens": 9}).json
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}], "name": None}]
    for answer in (chat(max_tokens=9), chat(parts, max_completion_tokens=9, user="me", tools=None)):
        assert (answer.object, answer.choices[0].message.role) == ("chat.completion", "assistant")
        assert answer.choices[0].message.content == expected["choices"][0]["text"]
        assert answer.usage.total_tokens == expected["usage"]["total_tokens"]


def test_no_limit_means_more_than_the_sixteen_tokens_of_completions(chat):
    answer = chat(max_tokens=None, min_tokens=40, logit_bias={EOS_TOKEN_ID: 100})
    assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (41, "stop")


def test_a_stream_joins_to_the_plain_answer(chat):
    fields = {"n": 2, "temperature": 1, "seed": 3, "max_tokens": 20, "logprobs": True, "top_logprobs": 3}
    plain = chat(**fields)
    *chunks, last = chat(stream=True, stream_options={"include_usage": True}, **fields)
    assert {chunk.object for chunk in chunks} == {"chat.completion.chunk"}
    assert last.usage.total_tokens == plain.usage.total_tokens
    for choice in plain.choices:
        parts = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        assert "".join(part.delta.content for part in parts) == choice.message.content
        entries = [entry for part in parts for entry in part.logprobs.content]
        assert [entry.bytes for entry in entries] == [entry.bytes for entry in choice.logprobs.content]
        assert b"".join(bytes(e.bytes) for e in entries).decode(errors="replace") == choice.message.content
        for entry in entries:
            top = [alternative.logprob for alternative in entry.top_logprobs]
            assert len(top) == 3 and top == sorted(top, reverse=True) and entry.logprob <= top[0]


def test_what_the_template_is_given(server):
    tool_call = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": '{"a":1}'}}
    history = [
        {"role": "developer", "content": [{"type": "text", "text": "A"}, {"type": "text", "text": "B"}]},
        {"role": "assistant", "content": None, "tool_calls": [tool_call]},
        {"role": "tool", "tool_call_id": "1", "content": "noon"},
    ]
    clock = {"type": "function", "function": {"name": "clock", "description": None, "parameters": None}}
    text = rendered(server, history, tools=TOOLS)
    for part in ("system\nA\nB<", '"arguments": {"a": 1}}', "<tool_response>\nnoon", json.dumps(clock)):
        assert part in text
    assert rendered(server, HELLO) == PROMPT
    assert rendered(server, HELLO, add_generation_prompt=False).endswith("Hello<|im_end|>\n")
    assert rendered(server, HELLO, continue_final_message=True).endswith("Hello")


def test_parse_with_a_pydantic_model(client):
    answer = client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Weather, n=4, seed=0)
    assert len({choice.message.parsed.model_dump_json() for choice in answer.choices}) > 1


def test_json_object_and_structured_outputs(chat):
    ending = {"logit_bias": {ord("}"): 100}}
    assert (
        json.loads(chat(response_format={"type": "json_object"}, **ending).choices[0].message.content) == {}
    )
    assert chat(structured_outputs={"regex": "[0-9]{3}"}).choices[0].message.content.isdecimal()
    assert chat(structured_outputs={"grammar": 'root ::= "yes"'}).choices[0].message.content == "yes"
    assert chat(structured_outputs={"json": {"const": [1]}}).choices[0].message.content == "[1]"


def test_a_named_tool_is_called_once(chat):
    choice = chat(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weather"}}).choices[0]
    (tool_call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("stop", None)
    assert tool_call.function.name == "weather" and Weather.model_validate_json(tool_call.function.arguments)


def test_a_streamed_call_joins_to_the_plain_one(client, chat):
    fields = {"tools": [WEATHER_TOOL], "tool_choice": "required", "parallel_tool_calls": False}
    (plain,) = chat(**fields).choices[0].message.tool_calls
    with client.chat.completions.stream(model="tiny", messages=HELLO, temperature=0, **fields) as stream:
        (choice,) = stream.get_final_completion().choices
    (streamed,) = choice.message.tool_calls
    assert (choice.finish_reason, streamed.function.name) == ("tool_calls", "weather")
    assert streamed.function.arguments == plain.function.arguments


@pytest.mark.slow
def test_required_tools_plain_and_streamed(client, chat):
    fields = {
        "tools": TOOLS,
        "tool_choice": "required",
        "n": 6,
        "temperature": 9,
        "seed": 1,
        "max_tokens": 900,
    }
    plain = chat(**fields)
    with client.chat.completions.stream(model="tiny", messages=HELLO, **fields) as stream:
        streamed = stream.get_final_completion()
    calls = [[c.function for c in choice.message.tool_calls] for choice in plain.choices]
    assert {function.name for functions in calls for function in functions} == {"weather", "clock"}
    assert max(map(len, calls)) > 1
    for functions, choice in zip(calls, streamed.choices, strict=True):
        assert choice.finish_reason == "tool_calls"
        assert len({c.id for c in choice.message.tool_calls}) == len(functions)
        for function, tool_call in zip(functions, choice.message.tool_calls, strict=True):
            assert (tool_call.function.name, tool_call.function.arguments) == (
                function.name,
                function.arguments,
            )
            assert function.arguments == "{}" or Weather.model_validate_json(function.arguments)
    single = chat(**fields, parallel_tool_calls=False)
    assert [len(choice.message.tool_calls) for choice in single.choices] == [1] * 6


def test_a_parsed_tool_call_can_be_sent_back(client, chat):
    tools = [openai.pydantic_function_tool(Weather)]
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    message = client.chat.completions.parse(model="tiny", messages=HELLO, **fields).choices[0].message
    assert isinstance(message.tool_calls[0].function.parsed_arguments, Weather)
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Rain"}
    answer = client.chat.completions.create(
        model="tiny", messages=[*HELLO, message, result], tools=tools, max_tokens=5
    )
    assert (answer.choices[0].finish_reason, answer.choices[0].message.tool_calls) == ("length", None)


def test_tool_choice_auto_and_none(chat):
    without = chat(max_tokens=5)
    auto = chat(tools=TOOLS, max_tokens=5)
    assert chat(tools=TOOLS, tool_choice="none", max_tokens=5).choices == auto.choices
    assert auto.usage.prompt_tokens > without.usage.prompt_tokens and auto.choices[0].message.content


@pytest.mark.parametrize(("first", "finish_reason"), [("<", "tool_calls"), ("{", "stop")])
def test_auto_with_a_response_format_gives_a_call_or_the_format(chat, first, finish_reason):
    response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": {"a": 1}}}}
    tools = [{"type": "function", "function": {"name": "clock", "strict": True}}]
    choice = chat(
        tools=tools, response_format=response_format, logit_bias={ord(first): 100, EOS_TOKEN_ID: 100}
    ).choices[0]
    assert choice.finish_reason == finish_reason
    assert choice.message.content == (None if first == "<" else '{"a": 1}')


def test_a_malformed_call_may_come_back_as_history(server):
    made = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{oops"}}]}
    body = {"messages": [*HELLO, made, {"role": "tool", "content": "Try again."}], "max_tokens": 1}
    assert call(server, "/v1/chat/completions", body).status == 200


class Upload(pydantic.BaseModel, extra="forbid"):
    """pydantic writes uniqueItems and $defs for it."""

    units: set[Unit] = pydantic.Field(max_length=2)


def test_an_answers_schema_is_relaxed_unless_it_is_strict(chat):
    def answer(tools=None, **strict):
        schema = {"name": "a", "schema": Upload.model_json_schema(), **strict}
        response_format = {"type": "json_schema", "json_schema": schema}
        return chat(response_format=response_format, tools=tools, logit_bias={ord("<"): -100})

    for tools in (None, TOOLS):
        for relaxed in (answer(tools), answer(tools, strict=False)):
            assert Upload.model_validate_json(relaxed.choices[0].message.content)
        with pytest.raises(
            openai.BadRequestError, match=r"response_format is strict.*uniqueItems"
        ) as refused:
            answer(tools, strict=True)
        assert refused.value.param == "response_format"


def test_a_tools_schema_is_relaxed_unless_it_is_strict(chat):
    def answer(**strict):
        function = {"name": "upload", "parameters": Upload.model_json_schema(), **strict}
        tools = [{"type": "function", "function": function}, WEATHER_TOOL]
        return chat(tools=tools, tool_choice={"type": "function", "function": {"name": "upload"}})

    assert Upload.model_validate_json(answer().choices[0].message.tool_calls[0].function.arguments)
    with pytest.raises(openai.BadRequestError, match=r"function upload.*uniqueItems") as refused:
        answer(strict=True)
    assert refused.value.param == "tools"
