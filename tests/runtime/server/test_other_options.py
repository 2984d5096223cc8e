"""Servers with other flags, variables and files than the shared one. Each test leaves its server idle."""

import shutil

import openai
import pytest

from tests.runtime.server.openai.test_chat import HELLO, TOOLS, Weather
from tests.support.servers import ENDLESS, NUM_SLOTS, call, change_json, connect, has_answered, read

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
SHORT = {"prompt": "Hi", "max_tokens": 4, "temperature": 0}
VLLM_GUARDS = {
    "VLLM_SERVER_DEV_MODE": "0",
    "VLLM_MAX_STOP_STRINGS": "1",
    "VLLM_MAX_STOP_TOKEN_IDS": "1",
    "VLLM_MAX_COMPLETION_PROMPTS": "1",
    "VLLM_MAX_TOKENIZE_TOKENS": "3",
}


class TestSecondServer:
    @pytest.fixture(scope="class")
    @classmethod
    def second(cls, server, start_server):
        flags = ("--max_waiting_requests=2", "--tool_call_parser=llama3_json", "--served_model_name=second")
        second = start_server(*flags, env=VLLM_GUARDS, generation_config={"max_new_tokens": 21})
        second.statuses_while_loading = [
            call(second, "/health").status,
            call(second, COMPLETIONS, SHORT).status,
        ]
        with second:
            yield second

    def test_it_was_not_healthy_while_loading(self, second):
        assert second.statuses_while_loading == [503, 503]
        assert call(second, "/health").status == 200

    def test_it_compiled_nothing_anew(self, second):
        assert second.log.count("Compiling jit") == second.log.count("compilation cache hit") > 10

    def test_llama_tool_calls(self, second):
        choice = {"type": "function", "function": {"name": "weather"}}
        with connect(second) as client:
            answer = client.chat.completions.create(
                model="second", max_tokens=300, messages=HELLO, tools=TOOLS, tool_choice=choice, logprobs=True
            ).choices[0]
        assert '"parameters"' in b"".join(bytes(entry.bytes) for entry in answer.logprobs.content).decode()
        assert Weather.model_validate_json(answer.message.tool_calls[0].function.arguments)

    def test_a_full_queue_turns_the_least_urgent_away(self, second):
        def send(priority, body=SHORT):
            return second.send(COMPLETIONS, body | {"priority": priority, "stream": True})

        running = []
        for count in range(1, NUM_SLOTS + 1):
            running.append(send(-9, ENDLESS))
            second.wait_for_load(running=count)
        least_urgent, kept = send(5), send(1)
        second.wait_for_load(running=NUM_SLOTS, waiting=2)

        refused = read(send(5))
        assert (refused.status, refused.getheader("Retry-After")) == (429, "1")
        assert not has_answered(least_urgent)
        urgent = send(0)
        assert read(least_urgent).json["error"]["type"] == "rate_limit_error"
        for connection in running:
            connection.close()
        for connection in (urgent, kept):
            assert read(connection).events[-1]["choices"][0]["finish_reason"] == "length"

    @pytest.mark.parametrize(("path", "body"), [(COMPLETIONS, {"prompt": "Hi"}), (CHAT, {"messages": HELLO})])
    def test_max_new_tokens_is_the_default_limit(self, second, path, body):
        def length(**fields):
            return call(second, path, body | {"ignore_eos": True} | fields).json["usage"]["completion_tokens"]

        assert (length(), length(max_tokens=25), length(min_tokens=23)) == (21, 25, 23)

    @pytest.mark.parametrize(
        ("path", "field", "fits", "too_much"),
        [
            (COMPLETIONS, "n", 2, 3),
            (COMPLETIONS, "stop", ["a"], ["a", "b"]),
            (COMPLETIONS, "stop_token_ids", [1], [1, 2]),
            (COMPLETIONS, "prompt", ["a"], ["a", "b"]),
            ("/tokenize", "prompt", "!!!", "!!!!"),
            ("/detokenize", "tokens", [1] * 3, [1] * 4),
        ],
    )
    def test_lowered_limits_hold_exactly(self, second, path, field, fits, too_much):
        body = SHORT if path == COMPLETIONS else {}
        assert call(second, path, body | {field: fits}).status == 200
        assert call(second, path, body | {field: too_much}).json["error"]["param"] == field

    def test_the_cache_cannot_be_reset(self, second):
        assert call(second, "/reset_prefix_cache", b"").status == 404


@pytest.mark.slow
class TestThirdServer:
    @pytest.fixture(scope="class")
    @classmethod
    def third(cls, checkpoint, start_server, tmp_path_factory):
        folder = shutil.copytree(checkpoint, tmp_path_factory.mktemp("other_template"), dirs_exist_ok=True)
        template = "{{ greeting }} {{ messages[0].content }}{% if change %}{{ messages.pop() }}{% endif %}"
        change_json(folder / "tokenizer_config.json", chat_template=template)
        flags = (f"--tokenizer={folder}", "--served_model_name=plain", "--scheduling_policy=deadline")
        unapplied = {"num_beams": 4, "max_new_tokens": 3}
        with start_server(*flags, "--generation_config=vllm", generation_config=unapplied) as third:
            yield third

    def test_a_template_without_tools_is_refused_by_name(self, third):
        with connect(third) as client, pytest.raises(openai.BadRequestError, match="plain takes no tools"):
            client.chat.completions.create(model="plain", messages=HELLO, tools=TOOLS)

    def test_the_template_gets_its_kwargs_and_runs_in_a_sandbox(self, third):
        body = {"messages": HELLO, "max_tokens": 1, "return_token_ids": True}
        answer = call(third, "/v1/chat/completions", body | {"chat_template_kwargs": {"greeting": "Ahoy"}})
        assert call(third, "/detokenize", {"tokens": answer.json["prompt_token_ids"]}).json["prompt"] == (
            "Ahoy Hello"
        )
        refused = call(third, "/v1/chat/completions", body | {"chat_template_kwargs": {"change": True}})
        assert refused.status == 400 and "unsafe" in refused.json["error"]["message"]

    def test_no_sampling_default_comes_from_the_file(self, third):
        answer = call(third, COMPLETIONS, {"prompt": "Hi", "ignore_eos": True}).json
        assert answer["usage"]["completion_tokens"] == 16

    def test_a_near_deadline_overtakes(self, third):
        background = third.send(COMPLETIONS, ENDLESS | {"n": NUM_SLOTS, "deadline": 1000})
        third.wait_for_load(running=NUM_SLOTS)
        later = third.send(COMPLETIONS, SHORT | {"deadline": 2000})
        third.wait_for_load(running=NUM_SLOTS, waiting=1)
        assert call(third, COMPLETIONS, SHORT | {"deadline": 1}).status == 200
        assert not has_answered(later)
        background.close()
        assert read(later).status == 200


@pytest.mark.slow
def test_a_bad_default_stops_the_start(start_server):
    with pytest.raises(RuntimeError, match=r"generation_config\.json, top_k must be an integer") as ended:
        start_server(generation_config={"top_k": 2.5}).__enter__()
    assert "--generation_config=vllm" in str(ended.value) and "Compiling:" not in str(ended.value)
    assert "Serving" not in str(ended.value) and "Traceback" not in str(ended.value)
