"""The keys of each answer are those of vLLM 0.36, whose clients read them without asking if they exist."""

import pytest

from tests.runtime.server.openai.test_chat import HELLO
from tests.support.servers import MAX_MODEL_LEN, call

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
BODIES = {COMPLETIONS: {"prompt": "Hi"}, CHAT: {"messages": HELLO}}
ENVELOPE = {"id", "object", "created", "model", "choices"}
COUNTS = {"prompt_tokens", "completion_tokens", "total_tokens"}


@pytest.fixture
def answer(server):
    def answer(path, **fields):
        body = BODIES[path] | {"max_tokens": 3, "temperature": 0, "ignore_eos": True} | fields
        response = call(server, path, body)
        return response.events if body.get("stream") else response.json

    return answer


def check(value, filled, null):
    assert {key for key in value if value[key] is not None} == set(filled)
    assert {key for key in value if value[key] is None} == set(null.split())


def test_a_whole_completion(answer):
    whole = answer(COMPLETIONS)
    null = "service_tier system_fingerprint kv_transfer_params ec_transfer_params metrics"
    check(whole, {*ENVELOPE, "usage"}, null)
    check(whole["usage"], {*COUNTS, "prompt_tokens_details"}, "completion_tokens_details")
    null = "logprobs stop_reason token_ids prompt_logprobs prompt_token_ids routed_experts weight_versions"
    check(whole["choices"][0], {"index", "text", "finish_reason"}, null)


def test_a_whole_chat(answer):
    whole = answer(CHAT)
    null = "service_tier system_fingerprint kv_transfer_params ec_transfer_params metrics"
    check(whole, {*ENVELOPE, "usage"}, f"{null} prompt_logprobs prompt_token_ids prompt_text")
    (choice,) = whole["choices"]
    null = "logprobs stop_reason token_ids routed_experts weight_versions"
    check(choice, {"index", "message", "finish_reason"}, null)
    check(choice["message"], {"role", "content"}, "refusal audio function_call reasoning")
    assert answer(CHAT, continue_final_message=True)["choices"][0]["message"]["role"] == "user"


def test_a_streamed_completion(answer):
    chunks = answer(COMPLETIONS, stream=True)
    assert all(chunk.keys() == ENVELOPE for chunk in chunks)
    null = "logprobs stop_reason token_ids prompt_token_ids"
    check(chunks[-1]["choices"][0], {"index", "text", "finish_reason"}, null)


@pytest.mark.parametrize("return_token_ids", [False, True])
def test_a_streamed_chat_has_the_prompts_ids_at_the_top_of_its_first_chunk(answer, return_token_ids):
    fields = {"return_token_ids": return_token_ids, "max_tokens": 100}
    whole, (first, *rest) = answer(CHAT, **fields), answer(CHAT, stream=True, **fields)
    assert first["prompt_token_ids"] == whole["prompt_token_ids"]
    assert bool(first["prompt_token_ids"]) == bool(first["choices"][0]["token_ids"]) == return_token_ids
    assert first.keys() == {*ENVELOPE, "prompt_token_ids", "prompt_text"}
    assert rest and all(chunk.keys() == ENVELOPE for chunk in rest)


@pytest.mark.parametrize("path", BODIES)
def test_continuous_usage_needs_include_usage_and_counts_its_own_choice(answer, path):
    options = {"continuous_usage_stats": True, "include_usage": False}
    assert not any("usage" in chunk for chunk in answer(path, stream=True, stream_options=options))
    *chunks, last = answer(path, stream=True, stream_options=options | {"include_usage": True}, n=2)
    ends = [chunk["usage"] for chunk in chunks if chunk["choices"][0]["finish_reason"]]
    prompt = last["usage"]["prompt_tokens"]
    assert ends == [{"prompt_tokens": prompt, "completion_tokens": 3, "total_tokens": prompt + 3}] * 2
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 6)


@pytest.mark.parametrize(("logprobs", "prompt_logprobs"), [(1, 5), (5, 1)])
def test_each_logprobs_field_gets_its_own_count(answer, logprobs, prompt_logprobs):
    fields = {"logprobs": logprobs, "prompt_logprobs": prompt_logprobs, "return_tokens_as_token_ids": True}
    (choice,) = answer(COMPLETIONS, prompt=[1, 2], echo=True, **fields)["choices"]
    assert len(choice["logprobs"]["top_logprobs"][1]) - logprobs in (0, 1)
    assert len(choice["prompt_logprobs"][1]) - prompt_logprobs in (0, 1)


def test_a_model_card(server, checkpoint):
    card = call(server, "/v1/models").json["data"][0]
    check(card, {"id", "object", "created", "owned_by", "root", "max_model_len", "permission"}, "parent")
    assert card["root"] == str(checkpoint)
    allowed = {key for key, value in card["permission"][0].items() if value is True}
    assert allowed == {"allow_sampling", "allow_logprobs", "allow_view"}


def test_tokenize_names_tokens_as_the_vocabulary_does(server):
    expected = {"count": 2, "max_model_len": MAX_MODEL_LEN, "tokens": [32, 33], "token_strs": None}
    assert call(server, "/tokenize", {"prompt": " !"}).json == expected
    named = call(server, "/tokenize", {"prompt": " !", "return_token_strs": True}).json
    assert named == expected | {"token_strs": ["Ġ", "!"]}
