import subprocess
import sys

import pytest

from benchmarks.server_process import child_environment
from pagejax.runtime.server.environment import guarded
from pagejax.runtime.server.options import ServerOptions


def options(flag=None, is_multi_process=False, **environ):
    given = ServerOptions(model_names=("m",), api_keys=() if flag is None else (flag,))
    return guarded(given, environ, is_multi_process=is_multi_process)


@pytest.mark.parametrize(
    ("flag", "environ", "key", "overridden"),
    [
        (None, {}, None, None),
        (None, {"VLLM_API_KEY": "v"}, "v", None),
        (None, {"VLLM_API_KEY": " v 1\r\n"}, "v 1", None),
        (None, {"PAGEJAX_API_KEY": "p", "VLLM_API_KEY": "p\n"}, "p", None),
        (None, {"PAGEJAX_API_KEY": "p", "VLLM_API_KEY": ""}, "p", None),
        (None, {"PAGEJAX_API_KEY": "p", "VLLM_API_KEY": "secret"}, "p", "$VLLM_API_KEY"),
        ("f", {"PAGEJAX_API_KEY": "secret"}, "f", "$PAGEJAX_API_KEY"),
    ],
)
def test_the_first_key_that_is_set_counts(caplog, flag, environ, key, overridden):
    assert options(flag, **environ).api_keys == ((key,) if key else ())
    assert overridden in caplog.text if overridden else not caplog.text
    assert "secret" not in caplog.text


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"flag": "", "VLLM_API_KEY": "v"}, "--api_key is empty"),
        ({"PAGEJAX_API_KEY": "", "VLLM_API_KEY": "v"}, "PAGEJAX_API_KEY is empty"),
        ({"VLLM_API_KEY": " \n"}, "VLLM_API_KEY is empty"),
        ({"VLLM_API_KEY": "one\ntwo"}, "VLLM_API_KEY holds a line break"),
        ({"VLLM_API_KEY": "\ufeffkey"}, "unprintable"),
        ({"VLLM_MAX_N_SEQUENCES": "many"}, "VLLM_MAX_N_SEQUENCES"),
        ({"VLLM_SERVER_DEV_MODE": "off"}, "VLLM_SERVER_DEV_MODE"),
        ({"VLLM_HOST_IP": "127.0.0.1", "is_multi_process": True}, "VLLM_HOST_IP"),
    ],
)
def test_a_guard_that_cannot_be_honoured_is_named(given, named):
    with pytest.raises(ValueError, match=named):
        options(**given)


def test_vllms_limits_only_lower_ours():
    assert options(VLLM_MAX_N_SEQUENCES="16384", VLLM_SERVER_DEV_MODE="1", VLLM_HOST_IP="::1") == options()
    assert options(VLLM_HTTP_MAX_REQUEST_BODY_SIZE="1000").max_request_bytes == 1000
    assert options(VLLM_MAX_N_SEQUENCES="4").max_n == 4
    assert options(VLLM_HTTP_MAX_REQUEST_BODY_SIZE="0", VLLM_MAX_TOKENIZE_TOKENS="-1") == options()


def test_a_bad_key_stops_the_start_before_the_port_opens():
    command = [sys.executable, "-m", "pagejax", "serve", "/no/such/model", "--port=0"]
    environment = child_environment(VLLM_API_KEY="")
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode != 0 and "$VLLM_API_KEY is empty" in result.stderr
    assert "Listening" not in result.stderr and "Traceback" not in result.stderr
