"""/v1/responses, through OpenAI's own clients."""

import asyncio
import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.agent import ANSWER, FUNCTIONS, HURRIED, MUSING, PREAMBLE, THOUGHT
from tests.support.servers import API_KEY, NAN_TOKEN_ID, call, connect

TOOLS = [{"type": "function", **each} for each in FUNCTIONS]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def client(agent_server):
    with connect(agent_server) as client:
        yield client


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def respond(request, client):
    def respond(input="Hi", **keywords):
        if not request.param:
            return client.responses.create(model="agent", input=input, **keywords)
        with client.responses.stream(model="agent", input=input, **keywords) as stream:
            return list(stream)[-1].response

    return respond


def summary(response):
    return [
        (
            item.type,
            (item.name, json.loads(item.arguments)) if item.type == "function_call" else item.content[0].text,
        )
        for item in response.output
    ]


def prompt_length(server, messages, **fields):
    return call(server, "/tokenize", {"messages": messages, **fields}).json["count"]


def test_reasoning_and_text_are_items(respond):
    response = respond(instructions="Be brief.", metadata={"a": "b"})
    assert summary(response) == [("reasoning", THOUGHT), ("message", ANSWER)]
    assert (response.status, response.output_text, response.metadata) == ("completed", ANSWER, {"a": "b"})
    assert (response.usage.output_tokens, response.usage.output_tokens_details.reasoning_tokens) == (7, 3)
    assert summary(respond(reasoning={"effort": "none"})) == [("message", ANSWER)]
    assert respond(extra_body={"thinking_token_budget": 1}).output_text == HURRIED
    cut = respond(max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in cut.output] == ["incomplete"]


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_tool_loop_gives_the_prompt_of_the_chat_route(agent_server, respond, is_stored):
    first = respond(tools=TOOLS, instructions="Old.", store=is_stored)
    call_item = ("function_call", ("weather", {"city": "Oslo"}))
    assert summary(first) == [("reasoning", MUSING), ("message", PREAMBLE), call_item]
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "Sun"}
    if is_stored:
        second = respond([result], tools=TOOLS, previous_response_id=first.id)
    else:
        items = [item.model_dump(exclude_none=True) for item in first.output]
        second = respond([{"role": "user", "content": "Hi"}, *items, result], tools=TOOLS)
    assert second.output_text == ANSWER
    calls = [{"function": {"name": "weather", "arguments": first.output[2].arguments}}]
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": PREAMBLE, "tool_calls": calls},
    ]
    messages.append({"role": "tool", "content": "Sun"})
    tools = [{"function": each} for each in FUNCTIONS]
    assert second.usage.input_tokens == prompt_length(agent_server, messages, tools=tools)


def test_every_event_has_openais_shape_and_they_add_up_to_the_answer(agent_server):
    events = call(agent_server, "/v1/responses", {"input": "Hi", "tools": TOOLS, "stream": True}).events
    for number, event in enumerate(events):
        assert EVENT.validate_python(event).sequence_number == number
    output = Response.model_validate(events[-1]["response"]).output
    assert [event["item"] for event in events if event["type"].endswith("item.done")] == events[-1][
        "response"
    ]["output"]
    texts = ["".join(e.get("delta", "") for e in events if e.get("item_id") == item.id) for item in output]
    assert texts == [MUSING, PREAMBLE, '{"city": "Oslo"}']


def test_a_format_and_a_tool_choice_are_enforced(client, respond):
    class City(pydantic.BaseModel):
        city: Literal["Rome"]

    assert client.responses.parse(model="agent", input="Hi", text_format=City).output_parsed == City(
        city="Rome"
    )
    clock = {"type": "function", "name": "clock"}
    for choice in (clock, {"type": "allowed_tools", "mode": "required", "tools": [clock]}):
        response = respond(tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
        assert summary(response) == [("reasoning", MUSING), ("function_call", ("clock", {}))]


def test_the_store_is_bounded_and_drops_what_was_used_longest_ago(client):
    def respond(length=3000, **keywords):
        return client.responses.create(model="agent", input="x" * length, max_output_tokens=1, **keywords)

    kept, dropped, deleted, unstored = respond(), respond(), respond(), respond(store=False)
    client.responses.delete(deleted.id)
    for _ in range(4):
        assert client.responses.retrieve(kept.id) == kept
        respond()
    for gone in (dropped, deleted, unstored):
        with pytest.raises(openai.NotFoundError, match="max_stored_response_bytes") as error:
            respond(previous_response_id=gone.id)
        assert error.value.param == "previous_response_id"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": "x" * 40_000}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0]"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "input[0]"),
        ({"input": [{"type": ["message"]}]}, "input[0]"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
        (
            {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [3]}},
            "tool_choice",
        ),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 3}}}}, "text.format"),
        ({"max_output_tokens": 40_000}, "max_output_tokens"),
        ({"background": True}, "background"),
        ({"conversation": "c"}, "conversation"),
        ({"priority": -3}, "priority"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_names_its_field(agent_server, fields, param):
    response = call(agent_server, "/v1/responses", {"input": "Hi", "stream": True, **fields})
    assert (response.status, response.json["error"]["param"]) == (400, param)


def test_a_failure_ends_the_stream_as_a_failed_response(agent_server):
    body = {"input": "Hi", "stream": True, "logit_bias": {str(NAN_TOKEN_ID): 100}}
    response = call(agent_server, "/v1/responses", body)
    if response.status == 200:  # unless both tokens came before the first was sent
        assert EVENT.validate_python(response.events[-1]).response.error.code == "server_error"
    else:
        assert response.json["error"]["type"] == "server_error"


@pytest.mark.slow
@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_agents_sdk_runs_a_tool_loop(agent_server, is_streamed):
    import agents

    agents.set_tracing_disabled(True)  # or it would send its traces to OpenAI
    asked = []

    @agents.function_tool
    def weather(city: Literal["Oslo"]) -> str:
        """The weather in a city."""
        asked.append(city)
        return "Sun"

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{agent_server.url}/v1", api_key=API_KEY) as client:
            model = agents.OpenAIResponsesModel("agent", client)
            agent = agents.Agent(name="Forecaster", instructions="Be brief.", tools=[weather], model=model)
            if not is_streamed:
                return await agents.Runner.run(agent, "Hi", auto_previous_response_id=True)
            result = agents.Runner.run_streamed(agent, "Hi")
            async for _ in result.stream_events():
                pass
            return result

    assert (asyncio.run(run()).final_output, asked) == (ANSWER, ["Oslo"])
