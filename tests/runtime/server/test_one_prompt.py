"""One conversation gives one prompt: through LLM.chat, `pagejax generate`, a chat request and /tokenize."""

import json
import random

import pytest

from pagejax import LLM, SamplingParams
from pagejax.runtime.server.options import ServerOptions
from pagejax.runtime.server.served_model import ServedModel
from tests.support.conversations import random_chat
from tests.support.engines import run_binary
from tests.support.servers import ENGINE_FLAGS, ENGINE_OPTIONS, MAX_MODEL_LEN, SHOW, call


@pytest.fixture(scope="module")
def same_llm(checkpoint):
    with LLM(checkpoint, **ENGINE_OPTIONS) as llm:
        yield llm


def chats(seeds):
    """Every other one is shown whole, so that no key escapes that the template happens not to read."""
    for seed in seeds:
        chat = random_chat(random.Random(seed))
        yield chat | {"messages": chat["messages"] + [SHOW] * (seed % 2)}


@pytest.mark.parametrize("seeds", [range(16), pytest.param(range(16, 200), marks=pytest.mark.slow)])
def test_llm_and_http_agree(server, same_llm, seeds):
    for chat in chats(seeds):
        (output,) = same_llm.chat(sampling_params=SamplingParams(max_tokens=1), use_tqdm=False, **chat)
        answer = call(server, "/v1/chat/completions", chat | {"max_tokens": 1, "return_token_ids": True})
        assert answer.json.get("prompt_token_ids") == output.prompt_token_ids, (chat, answer.json)
        assert call(server, "/tokenize", chat).json["tokens"] == output.prompt_token_ids, chat


@pytest.mark.parametrize("seeds", [range(16), pytest.param(range(16, 200), marks=pytest.mark.slow)])
def test_the_command_line_and_http_agree(server, checkpoint, compilation_cache, tmp_path, seeds):
    lines = [{"messages": chat["messages"]} for chat in chats(seeds)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = (f"--prompt_file={tmp_path / 'in.jsonl'}", "--max_tokens=1", *ENGINE_FLAGS)
    result = run_binary("generate", checkpoint, *flags, cache=compilation_cache)
    assert result.returncode == 0, result.stderr
    outputs = sorted(map(json.loads, result.stdout.splitlines()), key=lambda output: output["index"])
    expected = [call(server, "/tokenize", line).json["tokens"] for line in lines]
    assert [output["prompt_token_ids"] for output in outputs] == expected


def test_a_default_limit_shrinks_to_the_room_that_is_left(same_llm):
    model = ServedModel(same_llm.engine.front, ServerOptions(model_names=("m",)))
    limits = [model.default_max_tokens(MAX_MODEL_LEN - room, 0, fallback=16) for room in (17, 16, 3)]
    assert limits == [16, None, None]
