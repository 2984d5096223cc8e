"""The step loop's process and its API servers: they serve as one, and end as one."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.server_process import wait_for
from tests.support.servers import AUTH, ENDLESS, call, has_answered, read

COMPLETIONS = "/v1/completions"


def is_alive(process_id):
    try:
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_text_and_http_run_in_a_process_without_jax(server):
    (child,) = server.children()
    assert "jaxlib" in Path(f"/proc/{server.process.pid}/maps").read_text()
    assert "jaxlib" not in Path(f"/proc/{child}/maps").read_text()


def test_an_idle_step_loop_wakes_up_whenever_a_signal_comes():
    script = """
import signal, time
from pagejax.runtime.server.processes.loop_service import LoopService
service = LoopService(1)
service._has_failed = True  # idle, without an engine
signal.signal(signal.SIGALRM, lambda *_: time.sleep(0.2))  # past the end of the wait
signal.setitimer(signal.ITIMER_REAL, 0.02)
service.advance()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_a_request_larger_than_the_links_buffer_arrives(server):
    connection = server.send(COMPLETIONS, ENDLESS | {"prompt": [[7] * 8000] * 100, "max_tokens": 20000}, AUTH)
    wait_for(lambda: server.metrics()("num_requests_waiting") > 90)
    connection.close()
    server.wait_for_load()


@pytest.mark.slow
def test_several_api_servers_share_responses_and_metrics_and_end_when_one_does(start_server):
    with start_server("--api-server-count", "2") as own:
        first, second = own.children()

        def without(paused, *request):
            os.kill(paused, signal.SIGSTOP)
            try:
                return call(own, *request).json
            finally:
                os.kill(paused, signal.SIGCONT)

        body = {"input": "Hi", "max_output_tokens": 3, "ignore_eos": True}
        earlier = without(first, "/v1/responses", body)
        later = without(second, "/v1/responses", body | {"previous_response_id": earlier["id"]})
        assert later["usage"]["input_tokens"] > earlier["usage"]["input_tokens"]
        wait_for(lambda: own.metrics()("generation_tokens_total") == 6)

        os.kill(first, signal.SIGKILL)
        assert own.process.wait(10) == 1
        assert f"The API server {first} ended with signal 9" in own.log
        wait_for(lambda: not is_alive(second), seconds=10)


@pytest.mark.slow
def test_requests_get_an_error_when_the_step_loop_dies(start_server):
    with start_server() as own:
        (child,) = own.children()
        plain, streamed = (own.send(COMPLETIONS, ENDLESS | {"stream": stream}) for stream in (False, True))
        own.wait_for_load(running=2)
        wait_for(lambda: has_answered(streamed))
        own.process.kill()
        assert read(plain).status == read(streamed).events[-1]["error"]["code"] == 503
        wait_for(lambda: not is_alive(child), seconds=10)
        assert "The step loop's process has ended." in own.log and "Traceback" not in own.log


@pytest.mark.parametrize("victim", ["step loop", "API server"])
def test_a_death_while_the_model_loads_leaves_no_process(start_server, victim):
    own = start_server()
    (child,) = own.children()
    os.kill(child if victim == "API server" else own.process.pid, signal.SIGKILL)
    assert own.process.wait(30) != 0
    wait_for(lambda: not is_alive(child), seconds=30)
    own.__exit__()


def test_every_step_is_a_gap_in_the_metrics_though_the_api_server_falls_behind(server):
    server.wait_for_load()
    (child,), name = server.children(), "inter_token_latency_seconds_count"
    before = server.metrics()(name)
    connection = server.send(COMPLETIONS, ENDLESS | {"max_tokens": 200, "stream": True}, AUTH)
    wait_for(lambda: has_answered(connection), interval=0.001)
    os.kill(child, signal.SIGSTOP)
    try:
        time.sleep(0.2)
    finally:
        os.kill(child, signal.SIGCONT)
    assert "".join(event["choices"][0]["text"] for event in read(connection).events) == "a" * 200
    assert server.metrics()(name) - before == 199
