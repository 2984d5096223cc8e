"""Each limit in docs/server.md holds at exactly its number."""

import json

import pytest

from tests.runtime.server.openai.test_chat import HELLO
from tests.support.servers import AUTH, call

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
VALID = {
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 1},
    CHAT: {"messages": HELLO, "max_tokens": 1},
    "/tokenize": {"messages": HELLO},
}


def nested(depth, innermost, wrap):
    return wrap(nested(depth - 1, innermost, wrap)) if depth else innermost


def in_objects(levels, innermost=1):
    return {"metadata": nested(levels - 1, innermost, lambda inner: {"a": inner})}


def schema(num_chars):
    """Of that many characters when written without blanks or escapes."""
    return {"description": "字" * (num_chars - len('{"description":""}'))}


def response_format(num_chars):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema(num_chars)}}}


LIMITS = [
    ("metadata", 64, COMPLETIONS, in_objects),
    ("metadata", 64, COMPLETIONS, lambda n: in_objects(n, "text")),
    ("metadata", 64, COMPLETIONS, lambda n: in_objects(n - 1, {})),
    ("metadata", 64, COMPLETIONS, lambda n: in_objects(2, nested(n - 2, None, lambda inner: [0, inner]))),
    ("n", 128, COMPLETIONS, lambda n: {"n": n}),
    ("stop", 32, COMPLETIONS, lambda n: {"stop": [str(i) for i in range(n)]}),
    ("stop[0]", 256, COMPLETIONS, lambda n: {"stop": "🎉" * n}),
    ("logprobs", 20, COMPLETIONS, lambda n: {"logprobs": n}),
    ("prompt_logprobs", 20, COMPLETIONS, lambda n: {"prompt_logprobs": n}),
    ("top_logprobs", 20, CHAT, lambda n: {"logprobs": True, "top_logprobs": n}),
    (
        "logit_bias",
        1024,
        COMPLETIONS,
        lambda n: {"logit_bias": {f"{i % 400:0{4 + i // 400}}": 1 for i in range(n)}},
    ),
    ("stop_token_ids", 1024, COMPLETIONS, lambda n: {"stop_token_ids": [1] * n}),
    ("tools", 128, "/tokenize", lambda n: {"tools": [{"function": {"name": f"f{i}"}} for i in range(n)]}),
    ("request_id", 200, COMPLETIONS, lambda n: {"request_id": "x" * n}),
    ("response_format", 100_000, CHAT, response_format),
    ("structured_outputs", 100_000, CHAT, lambda n: {"structured_outputs": {"json": schema(n)}}),
    (
        "structured_outputs",
        100_000,
        CHAT,
        lambda n: {"structured_outputs": {"regex": "(?x)a #".ljust(n, "字")}},
    ),
    (
        "structured_outputs",
        100_000,
        CHAT,
        lambda n: {"structured_outputs": {"grammar": 'start: "a" //'.ljust(n, "字")}},
    ),
    pytest.param("prompt", 1024, COMPLETIONS, lambda n: {"prompt": ["a"] * n}, marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("param", "limit", "path", "fields"), LIMITS)
def test_a_limit_admits_its_number_and_no_more(server, param, limit, path, fields):
    admitted = call(server, path, VALID[path] | fields(limit))
    assert admitted.status == 200, admitted.json
    refused = call(server, path, VALID[path] | fields(limit + 1))
    assert (refused.status, refused.json["error"]["param"]) == (400, param)


@pytest.mark.parametrize("chunked", [False, True])
def test_the_size_of_a_body(server, chunked):
    def status(num_bytes):
        data = json.dumps({"prompt": "Hi"}).encode().ljust(num_bytes)
        return call(server, "/tokenize", iter([data]) if chunked else data, AUTH).status

    assert (status(4 * 2**20), status(4 * 2**20 + 1)) == (200, 413)
