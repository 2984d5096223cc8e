import signal
import socket
import subprocess
import sys
import time

import pytest

from benchmarks.server_process import child_environment, wait_for
from tests.runtime.server.openai.test_chat import HELLO
from tests.support.servers import AUTH, ENDLESS, NUM_SLOTS, call, has_answered, read

COMPLETIONS = "/v1/completions"
SHORT = {"prompt": "Hi", "max_tokens": 4, "temperature": 0}


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_running_and_waiting_requests(server, stream):
    before = server.metrics()("request_success_total", finished_reason="abort")
    connections = [server.send(COMPLETIONS, ENDLESS | {"stream": stream, "n": 2}, AUTH) for _ in range(3)]
    server.wait_for_load(running=NUM_SLOTS, waiting=2)
    for connection in connections:
        connection.close()
    wait_for(lambda: server.metrics()("request_success_total", finished_reason="abort") == before + 6)
    wait_for(lambda: server.metrics()("kv_cache_pages", state="held") == 0)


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


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_huge_prompt_holds_up_nobody(server):
    huge = [server.send("/tokenize", {"prompt": "ab cd " * 200_000}, AUTH) for _ in range(3)]
    assert call(server, COMPLETIONS, SHORT).status == 200
    assert not all(map(has_answered, huge))
    assert [read(connection).status for connection in huge] == [200] * 3


def test_an_urgent_request_gets_its_first_token_within_three_steps(server):
    before = server.metrics()
    background = [server.send(COMPLETIONS, ENDLESS | {"priority": 3}, AUTH) for _ in range(NUM_SLOTS + 2)]
    server.wait_for_load(running=NUM_SLOTS, waiting=2)
    for _ in range(10):
        assert call(server, COMPLETIONS, SHORT | {"priority": -3}).status == 200
    for connection in background:
        connection.close()
    server.wait_for_load()
    after = server.metrics()
    quick = {"name": "time_to_first_token_steps_bucket", "priority": "-3", "le": "3.0"}
    assert after(**quick) - before(**quick) == 10
    assert after("num_preemptions_total") > before("num_preemptions_total")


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
    code = "import sys, pagejax.runtime.server.processes.supervisor, pagejax.runtime.cli.api_server\n"
    code += "sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], env=child_environment()).returncode == 0


@pytest.mark.slow
def test_sigterm_drains_and_exits_0(start_server):
    with start_server() as own:
        blocker = own.send(COMPLETIONS, ENDLESS | {"n": NUM_SLOTS})
        own.wait_for_load(running=NUM_SLOTS)
        connection = own.send(COMPLETIONS, ENDLESS | {"max_tokens": 100})
        own.wait_for_load(running=NUM_SLOTS, waiting=1)
        own.process.send_signal(signal.SIGTERM)
        wait_for(lambda: "Finishing the open requests" in own.log)
        assert not has_answered(connection)
        blocker.close()
        assert read(connection).json["usage"]["completion_tokens"] == 100
        assert own.process.wait(60) == 0
        assert "Traceback" not in own.log


@pytest.mark.slow
@pytest.mark.parametrize(("timeout", "num_signals"), [(1, 1), (600, 2)])
def test_draining_ends_with_its_timeout_or_a_second_signal(start_server, timeout, num_signals):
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
from pagejax.runtime.engine.step_loop import StepLoop

def step(self, step=StepLoop.step):
    if os.path.exists(os.environ["FAULT"]):
        raise RuntimeError("The device is gone.")
    return step(self)

StepLoop.step = step
main()
"""


@pytest.mark.slow
def test_a_failed_step_fails_its_requests_and_health(start_server, tmp_path):
    with start_server(entry=("-c", FAULTY), env={"FAULT": str(tmp_path / "fault")}) as own:
        plain, streamed = (own.send(COMPLETIONS, ENDLESS | {"stream": stream}) for stream in (False, True))
        own.wait_for_load(running=2)
        wait_for(lambda: has_answered(streamed))
        (tmp_path / "fault").touch()
        assert read(plain).status == 503
        assert read(streamed).events[-1]["error"]["code"] == 503
        assert call(own, "/health").status == call(own, COMPLETIONS, SHORT).status == 503
        assert "The device is gone." in own.log
