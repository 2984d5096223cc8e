import collections

import openai
import pytest

from pagejax.runtime.server.openai.logprobs import LogprobsWriter
from pagejax.runtime.text.tokenizer import Tokenizer
from tests.support.servers import AUTH, DEFAULT_TOP_K, MAX_MODEL_LEN, NAN_TOKEN_ID, call
from tests.support.tiny import EOS_TOKEN_ID

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of this whole endpoint

PROMPT = "A prompt that is longer than one chunk of sixteen tokens."
CONTINUOUS = {"include_usage": True, "continuous_usage_stats": True}


@pytest.fixture
def complete(client):
    """Greedy by default. Fields that the client does not know go into the body as they are."""

    def complete(prompt=PROMPT, *, stream=False, headers=None, **fields):
        body = {"temperature": 0, **fields}
        return client.completions.create(
            model="tiny", prompt=prompt, stream=stream, extra_body=body, extra_headers=headers
        )

    return complete


def forced(text):
    return {"structured_outputs": {"choice": [text]}}


def test_the_four_forms_of_prompt_agree(server, complete):
    ids = [call(server, "/tokenize", {"prompt": text}).json["tokens"] for text in (PROMPT, "Other")]
    alone = [complete(PROMPT), complete(ids[1])]
    assert [answer.usage.prompt_tokens for answer in alone] == list(map(len, ids))
    assert alone[0].choices[0].text != alone[1].choices[0].text
    assert (alone[0].object, alone[0].model, alone[0].choices[0].finish_reason) == (
        "text_completion",
        "tiny",
        "length",
    )
    for prompts in ([PROMPT, "Other"], ids):
        answer = complete(prompts, n=2)
        assert [choice.index for choice in answer.choices] == [0, 1, 2, 3]
        assert [choice.text for choice in answer.choices] == [a.choices[0].text for a in alone for _ in "ab"]
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (sum(map(len, ids)), 4 * 16)


def test_a_stream_joins_to_the_plain_answer(complete):
    fields = {"n": 3, "temperature": 1, "seed": 7, "logprobs": 2, "echo": True, "return_token_ids": True}
    plain = complete([PROMPT, "Other"], **fields)
    *chunks, last = complete([PROMPT, "Other"], stream=True, stream_options={"include_usage": True}, **fields)
    assert len({choice.text for choice in plain.choices}) == 6
    for choice in plain.choices:
        parts = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [token for part in parts for token in part.token_ids] == choice.token_ids
        assert [o for part in parts for o in part.logprobs.text_offset] == choice.logprobs.text_offset
        logprobs = [value for part in parts for value in part.logprobs.token_logprobs]
        assert logprobs == pytest.approx(choice.logprobs.token_logprobs, abs=1e-4)
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
    assert all(chunk.usage is None and chunk.id == last.id for chunk in chunks)
    assert (last.choices, last.usage.total_tokens) == ([], plain.usage.total_tokens)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_a_text_as_generation_did(complete, max_tokens):
    generated = complete(logprobs=0, max_tokens=20, return_token_ids=True).choices[0]
    ids = generated.prompt_token_ids + generated.token_ids
    scored = complete([ids], echo=True, logprobs=1, max_tokens=max_tokens).choices[0]
    logprobs, tail = scored.logprobs, slice(len(generated.prompt_token_ids), len(ids))
    assert scored.text.startswith(PROMPT)
    assert len(logprobs.tokens) == len(ids) + max_tokens
    assert logprobs.token_logprobs[0] is None and logprobs.top_logprobs[0] is None
    assert logprobs.token_logprobs[tail] == pytest.approx(generated.logprobs.token_logprobs, abs=1e-4)
    assert logprobs.token_logprobs[tail] == [max(top.values()) for top in logprobs.top_logprobs[tail]]
    for token, offset in list(zip(logprobs.tokens, logprobs.text_offset, strict=True))[: tail.start]:
        assert PROMPT.startswith(token, offset)


def test_text_offsets_skip_what_the_tokenizer_put_first(checkpoint):
    writer, token_ids = LogprobsWriter(Tokenizer(checkpoint), False), [NAN_TOKEN_ID, *b"ab"]
    writer.align_echo(token_ids, "ab")
    assert writer.for_completion([*token_ids, ord("c")], [None] * 4, 0)["text_offset"] == [0, 0, 1, 2]


def test_a_nan_fails_a_prompt_that_is_only_scored(server):
    body = {"prompt": [1, NAN_TOKEN_ID, 2], "echo": True, "logprobs": 1, "max_tokens": 0}
    assert "not finite" in call(server, "/v1/completions", body).json["error"]["message"]


def test_usage_with_every_chunk(complete):
    *chunks, _ = complete(stream=True, stream_options=CONTINUOUS, return_token_ids=True)
    num_tokens = 0
    for chunk in chunks:
        num_tokens += len(chunk.choices[0].token_ids)
        assert chunk.usage.completion_tokens == num_tokens > 0


def test_logprobs_under_top_k_are_strict_json(server):
    body = {"prompt": "é!", "echo": True, "logprobs": 20, "top_k": 1, "max_tokens": 2, "prompt_logprobs": 1}
    choice = call(server, "/v1/completions", body).json["choices"][0]
    assert choice["logprobs"]["tokens"][:3] == ["bytes:\\xc3", "bytes:\\xa9", "!"]
    assert choice["logprobs"]["text_offset"][:3] == [0, 0, 1]
    assert len(choice["logprobs"]["top_logprobs"][-1]) == 20
    assert choice["prompt_logprobs"][2][str(ord("!"))]["logprob"] == choice["logprobs"]["token_logprobs"][2]


@pytest.mark.parametrize("stream", [False, True])
def test_stop_strings(complete, stream):
    def finish(**fields):
        answer = complete(stream=stream, **forced("XABCD") | fields)
        parts = [chunk.choices[0] for chunk in (answer if stream else [answer])]
        return "".join(part.text for part in parts), parts[-1].finish_reason, parts[-1].stop_reason

    assert finish(stop="AB") == ("X", "stop", "AB")
    assert finish(stop=["AB"], include_stop_str_in_output=True) == ("XAB", "stop", "AB")
    assert finish(stop="DZ", max_tokens=5) == ("XABCD", "length", None)
    stop_token = {"stop_token_ids": [ord("C")], "logit_bias": {ord("C"): 100}}
    assert finish(**stop_token, **forced("XAB")) == ("XAB", "stop", ord("C"))
    assert finish(**stop_token) == ("XABCD", "stop", ord("C"))  # it ends only an answer that is complete


def test_a_stop_token_does_not_cut_json(complete):
    eager = {"stop_token_ids": [ord("#")], "logit_bias": {ord("#"): 100, ord('"'): 50}}
    (choice,) = complete(structured_outputs={"json": {"type": "string"}}, **eager).choices
    assert (choice.text, choice.stop_reason) == ('""', ord("#"))


def test_a_seed_of_minus_one_is_no_seed(complete):
    assert len({complete(seed=-1, temperature=2, ignore_eos=True).choices[0].text for _ in range(4)}) == 4


def test_no_chunk_holds_part_of_a_character(complete):
    texts = [chunk.choices[0].text for chunk in complete(stream=True, **forced("A😀B"))]
    assert "".join(texts) == "A😀B"


def test_min_tokens_and_ignore_eos(complete):
    def length(**fields):
        return complete(logit_bias={EOS_TOKEN_ID: 100}, **fields).usage.completion_tokens

    assert (length(), length(min_tokens=5), length(ignore_eos=True)) == (1, 6, 16)


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": -2}, {"frequency_penalty": -2}, {"repetition_penalty": 0.1}]
)
def test_inverse_penalties_cause_repetition(complete, penalty):
    def distinct(**fields):
        return len(set(complete("Hi", max_tokens=40, return_token_ids=True, **fields).choices[0].token_ids))

    assert distinct(**penalty) < 0.75 * distinct()


def test_defaults_come_from_the_generation_config(complete):
    def distinct(**fields):
        answer = complete("Hi", n=40, max_tokens=1, temperature=5, seed=0, return_token_ids=True, **fields)
        return len(collections.Counter(choice.token_ids[0] for choice in answer.choices))

    assert distinct() == DEFAULT_TOP_K
    assert distinct(top_k=-1) == distinct(top_k=0) > 4 * DEFAULT_TOP_K
    assert distinct(top_p=1e-6) == distinct(min_p=1) == 1


def test_cached_tokens_follow_the_salt_the_rank_and_a_reset(server, complete):
    def cached(rank="0", **fields):
        answer = complete([7] * 40, max_tokens=1, headers={"X-data-parallel-rank": rank}, **fields)
        return answer.usage.prompt_tokens_details.cached_tokens

    assert [cached(), cached(), cached(cache_salt="mine"), cached(cache_salt="mine")] == [0, 32, 0, 32]
    assert [cached("1"), cached("1")] == [0, 32]
    assert call(server, "/reset_prefix_cache", b"").status == 200
    assert cached() == 0


def test_non_finite_logits_fail_that_request_alone(server, complete):
    expected = complete(max_tokens=100, ignore_eos=True).choices[0].text
    beside = complete(max_tokens=100, ignore_eos=True, stream=True)
    for stream in (False, True):
        with pytest.raises(openai.InternalServerError, match="finite"):
            complete([1, NAN_TOKEN_ID, 2], stream=stream)
    assert "".join(chunk.choices[0].text for chunk in beside) == expected
    assert complete(max_tokens=100, ignore_eos=True).choices[0].text == expected


def test_request_ids(server, complete):
    answer = complete(headers={"X-Request-Id": "mine"})
    assert (answer.id, answer._request_id) == ("cmpl-mine", "mine")
    assert complete(request_id="in-body").id == "cmpl-in-body"
    first, second = complete(), complete()
    assert first.id == f"cmpl-{first._request_id}" != second.id
    assert call(server, "/missing", headers={**AUTH, "X-Request-Id": "x"}).getheader("X-Request-Id") == "x"


def test_models_and_version(server, client):
    models = client.models.list().data
    assert [(model.id, model.max_model_len) for model in models] == [
        ("tiny", MAX_MODEL_LEN),
        ("alias", MAX_MODEL_LEN),
    ]
    assert client.models.retrieve("alias") == models[1]
    assert client.completions.create(model="alias", prompt="Hi", max_tokens=1).model == "tiny"
    assert call(server, "/version").json["version"][0].isdigit()


def test_tokenize_and_detokenize(server):
    tokenized = call(server, "/tokenize", {"prompt": "Héllo", "return_token_strs": True}).json
    assert tokenized["count"] == len(tokenized["tokens"]) == len(tokenized["token_strs"])
    assert call(server, "/detokenize", {"tokens": tokenized["tokens"]}).json == {"prompt": "Héllo"}


def test_the_api_key_guards_all_but_health_and_metrics(server):
    before = server.metrics()("http_requests_total", status="401")
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer é"}):
        for path, body in (("/v1/completions", {"prompt": "Hi"}), ("/v1/models", None), ("/version", None)):
            assert call(server, path, body, headers).json["error"]["code"] == 401
        assert call(server, "/tokenize", {"prompt": "Hi"}, headers).status == 401
    assert call(server, "/health", headers={}).status == 200
    assert server.metrics()("http_requests_total", status="401") == before + 12


def test_metrics_count_by_rank_and_priority(server, complete):
    server.wait_for_load()
    before = server.metrics()
    usages = [complete(priority=p, dp_rank=1, dp_relax=False, n=2).usage for p in (-1, 50, 51)]
    after = server.metrics()

    def grew(name, **labels):
        return after(name, **labels) - before(name, **labels)

    assert grew("prompt_tokens_total", engine="1") == sum(usage.prompt_tokens for usage in usages)
    assert grew("generation_tokens_total", engine="1", model_name="tiny") == 3 * 2 * 16
    assert grew("generation_tokens_total", engine="0") == 0
    assert grew("prefix_cache_hits_total") == sum(u.prompt_tokens_details.cached_tokens for u in usages) > 0
    assert grew("request_success_total", finished_reason="length") == 6
    for name in ("time_to_first_token_seconds", "e2e_request_latency_seconds", "request_queue_time_seconds"):
        assert (grew(f"{name}_count", priority="-1"), grew(f"{name}_count", priority=">3")) == (1, 2)
    assert grew("inter_token_latency_seconds_count") >= 3 * 15
    assert after("kv_cache_pages", engine="1") == 2048


def test_allowed_tokens_and_bad_words(complete):
    fields = {"allowed_token_ids": list(b"12"), "logit_bias": {ord("1"): 100}, "max_tokens": 6}
    assert complete(**fields).choices[0].text == "111111"
    assert complete(**fields, bad_words=["111"]).choices[0].text == "112112"
    for name, value in {"allowed_token_ids": [], "bad_words": [""], "prompt_logprobs": -1}.items():
        with pytest.raises(openai.BadRequestError) as refusal:
            complete(**{name: value})
        assert refusal.value.param == name
