"""The chat route with a model that thinks, and the fields that today's clients send."""

import json

import jsonschema
import pytest

from tests.support.agent import ANSWER, CLOSED_CITY, FUNCTIONS, HURRIED, MUSING, PREAMBLE, THOUGHT
from tests.support.servers import call, connect, rendered

HI = [{"role": "user", "content": "Hi"}]
SHOW = {"role": "user", "content": "show"}
TOOLS = [{"type": "function", "function": each} for each in FUNCTIONS]


@pytest.fixture(scope="module")
def client(agent_server):
    with connect(agent_server) as client:
        yield client


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def chat(request, client):
    def chat(messages=HI, **fields):
        keywords = {"model": "alias", "messages": messages, "extra_body": fields}
        if not request.param:
            answer = client.chat.completions.create(**keywords)
        else:
            with client.chat.completions.stream(**keywords, stream_options={"include_usage": True}) as stream:
                answer = stream.until_done().current_completion_snapshot
        answer.message, answer.finish_reason = answer.choices[0].message, answer.choices[0].finish_reason
        answer.reasoning = getattr(answer.message, "reasoning", None)
        assert getattr(answer.message, "reasoning_content", None) == answer.reasoning
        return answer

    return chat


def calls(answer):
    return [
        (each.function.name, json.loads(each.function.arguments)) for each in answer.message.tool_calls or ()
    ]


def test_the_thought_is_split_off_and_counted(chat):
    answer = chat()
    assert (answer.reasoning, answer.message.content) == (THOUGHT, ANSWER)
    assert (answer.usage.completion_tokens, answer.usage.completion_tokens_details.reasoning_tokens) == (7, 3)
    hidden = chat(include_reasoning=False)
    assert (hidden.reasoning, hidden.message.content, hidden.usage.completion_tokens) == (None, ANSWER, 7)
    cut = chat(max_tokens=2)
    assert (cut.reasoning, cut.message.content, cut.finish_reason) == ("Let me think.", None, "length")


def test_a_call_that_the_model_only_muses_about_is_no_call(chat):
    answer = chat(tools=TOOLS)
    assert (answer.reasoning, answer.message.content) == (MUSING, PREAMBLE)
    assert (calls(answer), answer.finish_reason) == ([("weather", {"city": "Oslo"})], "tool_calls")


@pytest.mark.parametrize(
    ("fields", "reasoning", "content"),
    [
        ({"thinking_token_budget": 1}, "Let me", HURRIED),
        ({"thinking_token_budget": 0}, None, HURRIED),
        ({"thinking_token_budget": 3}, THOUGHT, ANSWER),
        ({"reasoning_effort": "none"}, None, ANSWER),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}, None, HURRIED),
        ({"reasoning_effort": "high"}, THOUGHT, ANSWER),
    ],
)
def test_a_thought_keeps_to_its_budget(chat, fields, reasoning, content):
    answer = chat(**fields)
    assert (answer.reasoning, answer.message.content) == (reasoning, content)


def test_a_grammar_binds_only_after_the_thought(chat):
    answer = chat(
        response_format={"type": "json_schema", "json_schema": {"name": "c", "schema": CLOSED_CITY}}
    )
    assert answer.reasoning == THOUGHT
    jsonschema.validate(json.loads(answer.message.content), CLOSED_CITY)
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "clock"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    answer = chat(tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
    assert (answer.reasoning, calls(answer), answer.finish_reason) == (MUSING, [("clock", {})], "tool_calls")


def test_what_clients_send_reaches_the_template(agent_server):
    messages = [
        {"role": "assistant", "content": "a", "reasoning": "Hm.", "audio_id": {"x": [1]}},
        {"role": "observation", "content": {"rows": 3}},
    ]
    fields = {"documents": [{"text": "d"}], "verbosity": "low", "reasoning_effort": "high"}
    seen, _, *variables = json.loads(rendered(agent_server, [*messages, SHOW], **fields))
    assert seen[0].items() >= (messages[0] | {"reasoning_content": "Hm."}).items() and seen[1] == messages[1]
    assert variables == [[{"text": "d"}], "low", "calm", "high"]
    assert json.loads(rendered(agent_server, [SHOW], chat_template_kwargs={"mood": "bold"}))[4] == "bold"


def test_echo_repeats_the_message_that_is_continued(chat):
    begun = [*HI, {"role": "assistant", "content": "Well: It is "}]
    assert chat(begun, continue_final_message=True, echo=True).message.content == "Well: It is sunny."
    assert chat(echo=True, store=True, prompt_cache_retention="24h").message.content == ANSWER


@pytest.mark.parametrize(("side", "kept"), [(None, slice(-5, None)), ("right", slice(5))])
def test_a_prompt_is_truncated_on_request(server, side, kept):
    fields = {"truncate_prompt_tokens": 5, "truncation_side": side, "return_token_ids": True, "max_tokens": 1}
    text = "Start " + "x " * 500_000 + "the end."
    ends = call(server, "/tokenize", {"prompt": text[:50] + text[-50:]}).json["tokens"]
    for prompt in (text, ends):
        [choice] = call(server, "/v1/completions", {"prompt": prompt, **fields}).json["choices"]
        assert choice["prompt_token_ids"] == ends[kept]
    whole = call(server, "/tokenize", {"messages": HI}).json["tokens"]
    assert (
        call(server, "/v1/chat/completions", {"messages": HI, **fields}).json["prompt_token_ids"]
        == whole[kept]
    )


def test_chosen_tokens_get_the_logprobs_that_they_have_as_prompts(server):
    fields = {"return_tokens_as_token_ids": True, "temperature": 0, "max_tokens": 1}
    body = {"prompt": [[5, 6], [7, 8, 9]], "logprobs": 0, "logprob_token_ids": [65, 300, 3], **fields}
    for prompt, choice in zip(
        body["prompt"], call(server, "/v1/completions", body).json["choices"], strict=True
    ):
        [top], [sampled] = choice["logprobs"]["top_logprobs"], choice["logprobs"]["tokens"]
        assert set(top) == {sampled, "token_id:65", "token_id:300", "token_id:3"}
        for token in body["logprob_token_ids"]:
            echoed = {"prompt": [*prompt, token], "echo": True, "logprobs": 0, "max_tokens": 0}
            scores = call(server, "/v1/completions", echoed).json["choices"][0]["logprobs"]["token_logprobs"]
            assert top[f"token_id:{token}"] == pytest.approx(scores[-1], abs=1e-4)
