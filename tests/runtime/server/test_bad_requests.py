import collections
import copy
import json
import random
import re

import pytest

from pagejax.runtime.server.openai.schemas import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
)
from tests.runtime.server.openai.test_chat import HELLO, TOOLS
from tests.support.servers import AUTH, MAX_MODEL_LEN, call

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
VALID = {
    COMPLETIONS: {"model": "tiny", "prompt": "Hi", "max_tokens": 2},
    CHAT: {"model": "tiny", "messages": HELLO, "max_tokens": 2},
    "/tokenize": {"model": "tiny", "messages": HELLO},
    "/detokenize": {"model": "tiny", "tokens": [1, 2]},
}


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}


def tool(**function):
    return [{"type": "function", "function": {"name": "f", **function}}]


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]}]
BAD_FIELDS = [
    (COMPLETIONS, {"prompt": None}, "prompt"),
    (COMPLETIONS, {"prompt": ""}, "prompt"),
    (COMPLETIONS, {"prompt": []}, "prompt"),
    (COMPLETIONS, {"prompt": ["a", [1]]}, "prompt"),
    (COMPLETIONS, {"prompt": [1, True]}, "prompt"),
    (COMPLETIONS, {"prompt": [512]}, "prompt"),
    (COMPLETIONS, {"prompt": [-1]}, "prompt"),
    (COMPLETIONS, {"prompt": [10**30]}, "prompt"),
    (COMPLETIONS, {"prompt": ["a", "b\ud800"]}, "prompt[1]"),
    (COMPLETIONS, {"prompt": ["a"] * 1025}, "prompt"),
    (COMPLETIONS, {"prompt": [1] * (MAX_MODEL_LEN + 1)}, "prompt"),
    (COMPLETIONS, {"prompt": ["a"] * 100, "n": 100}, "n"),
    (COMPLETIONS, {"max_tokens": MAX_MODEL_LEN}, "max_tokens"),
    (COMPLETIONS, {"max_tokens": "2"}, "max_tokens"),
    (COMPLETIONS, {"min_tokens": 3}, "min_tokens"),
    (COMPLETIONS, {"temperature": float("nan")}, "temperature"),
    (COMPLETIONS, {"temperature": 10**400}, "temperature"),
    (COMPLETIONS, {"temperature": -1}, "temperature"),
    (COMPLETIONS, {"top_p": 0}, "top_p"),
    (COMPLETIONS, {"n": 129}, "n"),
    (COMPLETIONS, {"seed": 2**64}, "seed"),
    (COMPLETIONS, {"logprobs": 21}, "logprobs"),
    (COMPLETIONS, {"stop": ["a"] * 33}, "stop"),
    (COMPLETIONS, {"stop": "a" * 257}, "stop[0]"),
    (COMPLETIONS, {"stop_token_ids": [512]}, "stop_token_ids"),
    (COMPLETIONS, {"logit_bias": {"a": 1}}, "logit_bias"),
    (COMPLETIONS, {"logit_bias": {"512": 1}}, "logit_bias"),
    (COMPLETIONS, {"logit_bias": {"1": float("inf")}}, "logit_bias.1"),
    (COMPLETIONS, {"dp_rank": 2}, "dp_rank"),
    (COMPLETIONS, {"deadline": 1}, "deadline"),  # the policy is `priority`
    (COMPLETIONS, {"priority": 1.5}, "priority"),
    (COMPLETIONS, {"priority": -(2**63)}, "priority"),
    (COMPLETIONS, {"request_id": "job 1 "}, "request_id"),
    (COMPLETIONS, {"repetition_penalty": 1e-300}, "repetition_penalty"),
    (COMPLETIONS, {"suffix": "end"}, "suffix"),
    (COMPLETIONS, {"best_of": 2}, "best_of"),
    (COMPLETIONS, {"use_beam_search": True}, "use_beam_search"),
    (COMPLETIONS, {"tempreature": 1}, "tempreature"),
    (COMPLETIONS, {"stream_options": {"include_usage": True}}, "stream_options"),
    (COMPLETIONS, {"stream": True, "prompt_logprobs": 1}, "prompt_logprobs"),
    (COMPLETIONS, {"metadata": nested(100)}, "metadata"),
    (COMPLETIONS, {"structured_outputs": {"regex": "("}}, "structured_outputs"),
    (COMPLETIONS, {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": ["Hi"]}, "messages[0]"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages[0]"),
    (CHAT, {"messages": [{"role": "", "content": "Hi"}]}, "messages[0].role"),
    (CHAT, {"messages": IMAGE}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": "!" * MAX_MODEL_LEN}]}, "messages"),
    (CHAT, {"max_completion_tokens": MAX_MODEL_LEN}, "max_completion_tokens"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
    (CHAT, {"response_format": json_schema({"type": "colour"})}, "response_format"),
    (CHAT, {"response_format": json_schema({"enum": list(range(30000))})}, "response_format"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"tools": TOOLS, "tool_choice": tool()[0]}, "tool_choice"),
    (CHAT, {"tools": tool() * 2}, "tools"),
    (CHAT, {"tools": tool(name='a"b')}, "tools[0].function.name"),
    (CHAT, {"tools": tool(parameters={"properties": 1}), "tool_choice": "required"}, "tools"),
    (CHAT, {"tools": tool(parameters={"type": "string"}, strict=True)}, "tools"),
    (CHAT, {"tools": tool(parameters={"const": float("nan")})}, "tools[0].function.parameters"),
    (CHAT, {"tools": TOOLS, "structured_outputs": {"regex": "a"}}, "structured_outputs"),
    (CHAT, {"messages": [{"role": "user", "content": "\ud800"}]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": "", "name": "\ud800"}]}, "messages[0].name"),
    (CHAT, {"chat_template_kwargs": {"a": ["\ud800"]}}, "chat_template_kwargs"),
    (CHAT, {"add_generation_prompt": True, "continue_final_message": True}, "continue_final_message"),
    (COMPLETIONS, {"stop": ["\ud800"]}, "stop[0]"),
    ("/tokenize", {"prompt": "Hi"}, "prompt"),
    ("/detokenize", {"tokens": [-1]}, "tokens"),
]


def check_error(response, status=400):
    error = response.json["error"]
    assert (response.status, error["code"]) == (status, status), error
    assert error.keys() == {"message", "type", "param", "code"} and len(error["message"]) < 1000
    return error


@pytest.mark.parametrize(("path", "fields", "param"), BAD_FIELDS, ids=[row[2] for row in BAD_FIELDS])
def test_a_bad_field_is_named(server, path, fields, param):
    error = check_error(call(server, path, VALID[path] | fields))
    assert error["param"] == param and param in error["message"]


@pytest.mark.parametrize(
    "data",
    [b"", b"{", b"[]", b"null", b'{"a": "\xff"}', b"[" * 100_000, b'{"n": ' + b"9" * 5000 + b"}"],
    ids=len,
)
def test_a_body_that_is_no_json_object(server, data):
    assert check_error(call(server, COMPLETIONS, data))["message"].startswith("The body")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_body_as_windows_tools_save_it(server, encoding):
    text = json.dumps({"prompt": "é 🎉"}, ensure_ascii=False, indent=1).replace("\n", "\r\n")
    assert call(server, "/tokenize", text.encode(encoding)).json["tokens"] == list("é 🎉".encode())


@pytest.mark.parametrize("key", ["cat", "1.5", "-1", "", "9" * 30])
def test_a_logit_bias_key_that_is_no_token_id_is_named(server, key):
    body = VALID[COMPLETIONS] | {"logit_bias": {"1": 1, key: 1}}
    assert f"key {key!r}" in check_error(call(server, COMPLETIONS, body))["message"]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (COMPLETIONS, {"prompt": "!" * 4_000_000}, "prompt"),
        (COMPLETIONS, {"prompt": ["a", "!" * 4_000_000], "add_special_tokens": False}, "prompt"),
        (COMPLETIONS, {"prompt": [1] * (MAX_MODEL_LEN + 1)}, "prompt"),
        (COMPLETIONS, {"max_tokens": MAX_MODEL_LEN, "stream": True}, "max_tokens"),
        (CHAT, {"messages": [{"role": "user", "content": "!" * 4_000_000}]}, "messages"),
        (CHAT, {"messages": [*HELLO * MAX_MODEL_LEN, "never looked at"]}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": ["a"] * MAX_MODEL_LEN}, "nor this"]}, "messages"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [0] * (MAX_MODEL_LEN + 1)}]}, "messages"),
        (COMPLETIONS, {"prompt": ["\ud800 is never looked at", "!" * 40_000]}, "prompt"),
        (CHAT, {"max_completion_tokens": MAX_MODEL_LEN}, "max_completion_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_too_long_a_request_gets_the_words_that_clients_look_for(server, path, fields, param):
    error = check_error(call(server, path, VALID[path] | fields))
    assert error["message"].startswith(f"This model's maximum context length is {MAX_MODEL_LEN} tokens")
    assert error["param"] == param
    counts = [int(count) for count in re.findall(r"\d+", error["message"])]
    assert max(counts) < 4 * MAX_MODEL_LEN  # of a huge text, only the start was tokenised


def test_prompts_are_counted_before_they_are_checked(server):
    error = check_error(call(server, COMPLETIONS, {"prompt": [*"a" * 1024, None]}))
    assert "at most 1024 prompts, got 1025" in error["message"]


def test_other_statuses(server):
    assert check_error(call(server, COMPLETIONS, {"prompt": "Hi", "model": "big"}), 404)["param"] == "model"
    check_error(call(server, "/v1/images/generations", {}), 404)
    check_error(call(server, COMPLETIONS), 405)
    check_error(call(server, COMPLETIONS, b"", {**AUTH, "Content-Length": str(2**40)}), 413)
    check_error(call(server, COMPLETIONS, iter([b" " * 2**20] * 5)), 413)  # chunked, so of unknown length


@pytest.mark.parametrize(
    ("headers", "param"),
    [
        ({"X-data-parallel-rank": "one"}, "X-data-parallel-rank"),
        ({"X-data-parallel-rank": "2"}, "dp_rank"),
        ({"X-Request-Id": "x" * 201}, "X-Request-Id"),
    ],
)
def test_a_bad_header(server, headers, param):
    assert check_error(call(server, COMPLETIONS, VALID[COMPLETIONS], AUTH | headers))["param"] == param


@pytest.mark.parametrize(("path", "schema"), [(COMPLETIONS, CompletionRequest), (CHAT, ChatRequest)])
def test_nulls_and_harmless_fields_pass(server, path, schema):
    nulls = dict.fromkeys([*schema.model_fields, "unheard_of"])
    harmless = {"user": "me", "use_beam_search": False, "stop": [], "response_format": {"type": "text"}}
    assert call(server, path, nulls | harmless | VALID[path]).status == 200


def test_a_whole_number_may_have_a_decimal_point(server):
    body = VALID[COMPLETIONS] | {"max_tokens": 3.0, "top_k": 50.0, "n": 2.0, "seed": 1.0, "ignore_eos": True}
    assert call(server, COMPLETIONS, body).json["usage"]["completion_tokens"] == 6


VALUES = [
    *(None, True, False, 0, 1, 2, -1, 20, 2**31, 2**63, -(2**63) - 1, 10**40, 0.5, -0.0, 1e-300, 1e-40, 1e37),
    *(float("nan"), "", "a", "auto", "required", "\ud800", "\x00", "😀", "{}", "object", "text", "assistant"),
    *([], [0], [[]], [[1, 2], [3]], ["a", "b"], [None], {}, {"1": 5}, {"a": {}}, {"type": "json_object"}),
    *({"self": 1}, {"\udfff": 1}, {"$ref": "#"}, {"regex": "a*"}, {"include_usage": True}, HELLO, TOOLS),
]
RICH = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]},
    ],
    "tools": tool(parameters={"type": "object", "properties": {"a": {"type": "integer"}}}, strict=True),
}


def mutate(rng, body, fields):
    """Puts a random value into a random field, or somewhere inside one."""
    parent, key = body, rng.choice(fields if rng.random() < 0.7 else list(body))
    inner = body.get(key)
    while isinstance(inner, dict | list) and inner and rng.random() < 0.85:
        parent, key = inner, rng.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
        inner = parent[key]
    parent[key] = copy.deepcopy(rng.choice(VALUES))


@pytest.mark.parametrize(
    ("path", "schema", "extra", "rounds"),
    [
        (COMPLETIONS, CompletionRequest, {}, 700),
        (CHAT, ChatRequest, {"response_format": json_schema({"type": "array", "items": {}})}, 400),
        (CHAT, ChatRequest, RICH, 300),
        ("/tokenize", TokenizeRequest, RICH, 200),
        ("/detokenize", DetokenizeRequest, {}, 100),
    ],
)
@pytest.mark.parametrize(("seed", "share"), [(0, 0.2), pytest.param(1, 3, marks=pytest.mark.slow)])
def test_fuzzing_never_gets_a_5xx(server, path, schema, extra, rounds, seed, share):
    rng, statuses = random.Random(seed), collections.Counter()
    for _ in range(max(100, int(rounds * share))):
        body = copy.deepcopy(VALID[path] | extra)
        for _ in range(rng.randint(1, 2)):
            mutate(rng, body, list(schema.model_fields))
        if path == CHAT and body["max_tokens"] is None:
            body["max_tokens"] = 2  # or it would run to the end of the context
        response = call(server, path, body)
        statuses[response.status] += 1
        if response.status == 200:
            assert not any("error" in event for event in getattr(response, "events", [])), json.dumps(body)
        else:
            assert response.status in (400, 404), json.dumps(body)
            assert check_error(response, response.status)["param"] or "\\udfff" in json.dumps(body)
    assert statuses[200] and statuses[400]
    server.wait_for_load()
    assert server.metrics()("kv_cache_pages", state="held") == 0
