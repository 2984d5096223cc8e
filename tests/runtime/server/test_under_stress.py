import json
import select
import signal
import socket
import subprocess
import sys
import time

import openai
import pytest

from benchmarks.server_process import child_environment, wait_for
from tests.runtime.server.openai.test_chat import HELLO, TOOLS, Weather
from tests.support.servers import AUTH, ENDLESS, NUM_SLOTS, call, connect, read
from tests.support.tiny import write_json, write_tiny_checkpoint

COMPLETIONS = "/v1/completions"
SHORT = {"prompt": "Hi", "max_tokens": 4, "temperature": 0}


def has_answered(connection):
    return bool(select.select([connection.sock], [], [], 0)[0])


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_running_and_waiting_requests(server, stream):
    before = server.metrics()("request_success_total", finished_reason="abort")
    connections = [server.send(COMPLETIONS, ENDLESS | {"stream": stream, "n": 2}, AUTH) for _ in range(3)]
    server.wait_for_load(running=NUM_SLOTS, waiting=2)
    for connection in connections:
        connection.close()
    wait_for(lambda: server.metrics()("request_success_total", finished_reason="abort") == before + 6)
    assert server.metrics()("kv_cache_pages", state="held") == 0


def test_a_disconnect_before_the_prompt_is_scored_is_no_server_error(server):
    before = server.metrics()("http_requests_total", status="499")
    running = server.send(COMPLETIONS, ENDLESS | {"n": NUM_SLOTS, "stream": True}, AUTH)
    server.wait_for_load(running=NUM_SLOTS)
    wait_for(lambda: has_answered(running))
    scoring = server.send(COMPLETIONS, SHORT | {"echo": True, "logprobs": 1}, AUTH)
    server.wait_for_load(running=NUM_SLOTS, waiting=1)
    scoring.close()
    wait_for(lambda: server.metrics()("http_requests_total", status="499") == before + 1)
    running.close()
    server.wait_for_load()


def test_a_slow_reader_holds_up_nobody_and_misses_nothing(server):
    # Its answer is several times what the sockets can hold.
    body = ENDLESS | {"max_tokens": 250, "n": 4, "logprobs": True, "top_logprobs": 20, "messages": HELLO}
    body = body | {"prompt": None, "return_tokens_as_token_ids": True}
    slow = server.send("/v1/chat/completions", body | {"stream": True}, AUTH)
    slow.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    plain = call(server, "/v1/chat/completions", body).json["choices"][0]
    server.wait_for_load()
    parts = [event["choices"][0] for event in read(slow).events if event["choices"][0]["index"] == 0]
    assert "".join(part["delta"]["content"] for part in parts) == plain["message"]["content"]
    assert sum(len(part["logprobs"]["content"]) for part in parts) == 250


def test_a_huge_prompt_holds_up_nobody(server):
    huge = [server.send("/tokenize", {"prompt": "ab cd " * 200_000}, AUTH) for _ in range(3)]
    assert call(server, COMPLETIONS, SHORT).status == 200
    assert not all(map(has_answered, huge))
    assert [read(connection).status for connection in huge] == [200] * 3


def test_an_urgent_request_gets_its_first_token_within_three_steps(server):
    background = [server.send(COMPLETIONS, ENDLESS | {"priority": 3}, AUTH) for _ in range(NUM_SLOTS + 2)]
    server.wait_for_load(running=NUM_SLOTS, waiting=2)
    for _ in range(10):
        assert call(server, COMPLETIONS, SHORT | {"priority": -3}).status == 200
    metric = server.metrics()
    for connection in background:
        connection.close()
    assert metric("time_to_first_token_steps_bucket", priority="-3", le="3.0") == 10
    server.wait_for_load()
    assert server.metrics()("num_preemptions_total") > 0


def test_the_log_has_throughput_and_no_prompts(server):
    start = len(server.log)
    call(server, COMPLETIONS, SHORT | {"prompt": "a secret"})
    call(server, COMPLETIONS, SHORT | {"prompt": ["a secret", 1]})
    wait_for(lambda: "KV cache" in server.log[start:])
    assert "secret" not in server.log


def test_a_busy_port_is_reported_before_the_model_loads(server):
    command = [sys.executable, "-m", "pagejax", "serve", "/no/such/model", f"--port={server.port}"]
    result = subprocess.run(command, env=child_environment(), capture_output=True, text=True, timeout=120)
    assert result.returncode != 0 and "Traceback" not in result.stderr
    assert f"127.0.0.1:{server.port}" in result.stderr and "--port" in result.stderr


def test_the_server_leaves_importing_jax_to_the_engine():
    code = "import sys, pagejax.runtime.server.lifecycle; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], env=child_environment()).returncode == 0


class TestSecondServer:
    """Its tests run in order: the last one shuts it down."""

    @pytest.fixture(scope="class")
    @classmethod
    def second(cls, server, start_server):
        second = start_server("--max_waiting_requests=2", "--tool_call_parser=llama3_json")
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

    def test_llama_tool_calls(self, second, checkpoint):
        choice = {"type": "function", "function": {"name": "weather"}}
        with connect(second) as client:
            answer = client.chat.completions.create(
                model=str(checkpoint), messages=HELLO, tools=TOOLS, tool_choice=choice, logprobs=True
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

    def test_sigterm_drains_and_exits_0(self, second):
        connection = second.send(COMPLETIONS, ENDLESS | {"max_tokens": 1000})
        second.wait_for_load(running=1)
        second.process.send_signal(signal.SIGTERM)
        assert not has_answered(connection)
        assert read(connection).json["usage"]["completion_tokens"] == 1000
        assert second.process.wait(60) == 0
        assert "Traceback" not in second.log


@pytest.mark.parametrize(("timeout", "num_signals"), [(1, 1), (600, 2)])
def test_draining_ends_with_its_timeout_or_a_second_signal(server, start_server, timeout, num_signals):
    with start_server(f"--shutdown_timeout_seconds={timeout}") as own:
        connection = own.send(COMPLETIONS, ENDLESS | {"n": 16})
        own.wait_for_load(running=NUM_SLOTS, waiting=16 - NUM_SLOTS)
        for _ in range(num_signals):
            own.process.send_signal(signal.SIGINT)
            time.sleep(0.3)
        assert read(connection).status == 503
        own.process.wait(30)
        assert "Traceback" not in own.log


# The real binary, with a step that raises once the file named in FAULT exists.
FAULTY = """
import os
from pagejax.runtime.cli.main import main
from pagejax.runtime.engine.engine import Engine

def step(self, step=Engine.step):
    if os.path.exists(os.environ["FAULT"]):
        raise RuntimeError("The device is gone.")
    return step(self)

Engine.step = step
main()
"""


class TestThirdServer:
    """Its tests run in order: the last one breaks it."""

    @pytest.fixture(scope="class")
    @classmethod
    def third(cls, server, start_server, tmp_path_factory):
        folder = write_tiny_checkpoint(tmp_path_factory.mktemp("other_template"))
        settings = json.loads((folder / "tokenizer_config.json").read_text())
        template = "{{ greeting }} {{ messages[0].content }}{% if change %}{{ messages.pop() }}{% endif %}"
        write_json(folder / "tokenizer_config.json", settings | {"chat_template": template})
        flags = (f"--tokenizer={folder}", "--served_model_name=plain", "--scheduling_policy=deadline")
        with start_server(*flags, entry=("-c", FAULTY), env={"FAULT": str(folder / "fault")}) as third:
            third.fault = folder / "fault"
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

    def test_a_near_deadline_overtakes(self, third):
        background = third.send(COMPLETIONS, ENDLESS | {"n": NUM_SLOTS, "deadline": 1000})
        third.wait_for_load(running=NUM_SLOTS)
        later = third.send(COMPLETIONS, SHORT | {"deadline": 2000})
        third.wait_for_load(running=NUM_SLOTS, waiting=1)
        assert call(third, COMPLETIONS, SHORT | {"deadline": 1}).status == 200
        assert not has_answered(later)
        background.close()
        assert read(later).status == 200

    def test_a_failed_step_fails_its_requests_and_health(self, third):
        plain, streamed = (third.send(COMPLETIONS, ENDLESS | {"stream": stream}) for stream in (False, True))
        third.wait_for_load(running=2)
        wait_for(lambda: has_answered(streamed))
        third.fault.touch()
        assert read(plain).status == 503
        assert read(streamed).events[-1]["error"]["code"] == 503
        assert call(third, "/health").status == call(third, COMPLETIONS, SHORT).status == 503
        assert "The device is gone." in third.log
