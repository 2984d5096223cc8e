"""/v1/messages, through Anthropic's own client."""

import json
import re

import anthropic
import pydantic
import pytest
from anthropic.types import RawMessageStreamEvent

from pagejax.runtime.server.anthropic.blocks import as_chat
from pagejax.runtime.server.anthropic.schemas import CountTokensRequest
from tests.support.agent import ANSWER, CLOSED_CITY, FUNCTIONS, HURRIED, MUSING, PREAMBLE, THOUGHT
from tests.support.servers import API_KEY, MAX_MODEL_LEN, call

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [
    {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in FUNCTIONS
]


@pytest.fixture(scope="module")
def client(agent_server):
    with anthropic.Anthropic(
        base_url=agent_server.url, api_key=API_KEY, max_retries=0, timeout=120
    ) as client:
        yield client


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def send(request, client):
    def send(messages=HI, **keywords):
        keywords = {"model": "agent", "messages": messages, "max_tokens": 100, **keywords}
        if not request.param:
            return client.messages.create(**keywords)
        with client.messages.stream(**keywords) as stream:
            return stream.get_final_message()

    return send


def summary(message):
    return [
        (each.name, each.input) if each.type == "tool_use" else getattr(each, each.type)
        for each in message.content
    ]


def test_thinking_and_text_are_blocks(client, send):
    system = [{"type": "text", "text": "Be brief. " * 5, "cache_control": {"type": "ephemeral"}}]
    message = send(system=system, max_tokens=2 * MAX_MODEL_LEN, metadata={"user_id": "u"})
    assert (summary(message), message.stop_reason) == ([THOUGHT, ANSWER], "end_turn")
    send(system=system, extra_headers={"X-data-parallel-rank": "0"})
    usage = send(system=system, extra_headers={"X-data-parallel-rank": "0"}).usage
    counted = client.messages.count_tokens(model="agent", messages=HI, system=system).input_tokens
    assert usage.cache_read_input_tokens > 0 and usage.input_tokens + usage.cache_read_input_tokens == counted
    assert (usage.output_tokens, usage.output_tokens_details.thinking_tokens) == (7, 3)


@pytest.mark.parametrize(
    ("keywords", "blocks", "stop"),
    [
        ({"thinking": {"type": "disabled"}}, [ANSWER], ("end_turn", None)),
        ({"thinking": {"type": "enabled", "budget_tokens": 1}}, ["Let me", HURRIED], ("end_turn", None)),
        ({"thinking": {"type": "adaptive", "display": "omitted"}}, ["", ANSWER], ("end_turn", None)),
        ({"max_tokens": 1}, ["Let me"], ("max_tokens", None)),
        ({"stop_sequences": ["sun"]}, [THOUGHT, "It is "], ("stop_sequence", "sun")),
        ({"messages": [*HI, {"role": "assistant", "content": "It is "}]}, ["sunny."], ("end_turn", None)),
    ],
)
def test_how_a_message_ends(send, keywords, blocks, stop):
    message = send(**keywords)
    assert (summary(message), (message.stop_reason, message.stop_sequence)) == (blocks, stop)


def test_a_tool_loop(send):
    first = send(tools=TOOLS)
    assert (summary(first), first.stop_reason) == (
        [MUSING, PREAMBLE, ("weather", {"city": "Oslo"})],
        "tool_use",
    )
    result = {"type": "tool_result", "tool_use_id": first.content[2].id, "content": "Sun"}
    messages = [*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    assert summary(send(messages, tools=TOOLS)) == [THOUGHT, ANSWER]


def test_blocks_become_turns_and_a_hidden_thought_comes_back(send):
    first = send(tools=TOOLS, thinking={"type": "adaptive", "display": "omitted"})
    call_id = first.content[2].id
    result = {"type": "tool_result", "tool_use_id": call_id, "content": [{"type": "text", "text": "No"}]}
    messages = [
        {"role": "assistant", "content": [block.model_dump() for block in first.content]},
        {"role": "user", "content": [result | {"is_error": True}, {"type": "text", "text": "So?"}]},
        {"role": "system", "content": "Late."},
    ]
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: 1", "Early.")]
    calls = [{"id": call_id, "function": {"name": "weather", "arguments": {"city": "Oslo"}}}]
    assert as_chat(CountTokensRequest(messages=messages, system=system)).messages == [
        {"role": "system", "content": "Early.\n\nLate."},
        {"role": "assistant", "content": [PREAMBLE], "reasoning": MUSING, "tool_calls": calls},
        {"role": "tool", "tool_call_id": call_id, "content": "Error: No"},
        {"role": "user", "content": ["So?"]},
    ]


def test_a_format_and_a_tool_choice_are_enforced(send):
    message = send(output_config={"format": {"type": "json_schema", "schema": CLOSED_CITY}})
    assert json.loads(message.content[1].text)["city"] in ("Oslo", "Rome")
    assert summary(send(tools=TOOLS, tool_choice={"type": "tool", "name": "clock"})) == [
        MUSING,
        ("clock", {}),
    ]
    assert send(tools=TOOLS, tool_choice={"type": "any", "disable_parallel_tool_use": True}).content[1].name
    assert send(tools=TOOLS, tool_choice={"type": "none"}).stop_reason == "end_turn"


def test_every_event_has_anthropics_shape(agent_server):
    body = {"messages": HI, "max_tokens": 100, "tools": TOOLS, "stream": True}
    events = call(agent_server, "/v1/messages?beta=true", body).events
    kinds = [pydantic.TypeAdapter(RawMessageStreamEvent).validate_python(event).type for event in events]
    blocks = ["content_block_start", "content_block_stop"] * 3
    assert [kind for kind in kinds if kind != "content_block_delta"] == [
        *("message_start", *blocks, "message_delta", "message_stop")
    ]


@pytest.mark.parametrize(
    ("keywords", "kind", "cause"),
    [
        (
            {"extra_headers": {"X-Api-Key": "wrong", "Authorization": "Bearer wrong"}},
            "authentication_error",
            "x-api-key",
        ),
        ({"model": "other"}, "not_found_error", "'other' does not exist"),
        ({"system": "x" * 40_000}, "invalid_request_error", "^prompt is too long"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "invalid_request_error",
            r"content\[0\]",
        ),
        ({"messages": [{"role": "user", "content": []}]}, "invalid_request_error", "no content"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "invalid_request_error", r"tools\[0\].type"),
        ({"stop_sequences": [""]}, "invalid_request_error", "stop_sequences"),
        ({"extra_body": {"priority": -3}}, "invalid_request_error", "min_priority"),
    ],
)
def test_errors_have_anthropics_shape(send, keywords, kind, cause):
    with pytest.raises(anthropic.APIStatusError) as caught:
        send(**keywords)
    body = caught.value.body
    assert (body["type"], body["error"]["type"]) == ("error", kind) and caught.value.request_id
    assert re.search(cause, body["error"]["message"])
