"""An API key is a tenant, and shows nowhere."""

import pytest

from pagejax.runtime.server.options import ServerOptions
from pagejax.runtime.server.tenants import check_weighted, identify
from tests.support.servers import ENDLESS, NUM_SLOTS, call, has_answered

KEYS = ("sk-flooding-secret", "sk-light-secret")


def test_a_tenant_is_the_place_of_its_key():
    options = ServerOptions(model_names=("m",), api_keys=KEYS)
    assert identify({"authorization": f"Bearer {KEYS[0]}"}, options) == "key-1"
    assert identify({"authorization": "Bearer wrong", "x-api-key": KEYS[1]}, options) == "key-2"


def test_an_unchecked_key_gives_a_name_that_no_other_server_shares():
    one, other = ServerOptions(model_names=("m",)), ServerOptions(model_names=("m",))
    names = [identify({"x-api-key": key}, options) for options in (one, other) for key in KEYS]
    assert len(set(names)) == 4 and identify({"authorization": f"Bearer {KEYS[0]}"}, one) == names[0]
    assert identify({}, one) is None


@pytest.mark.parametrize("name", [KEYS[0], "key-3"])
def test_a_weight_for_an_unknown_tenant_is_refused_without_its_name(name):
    check_weighted(["key-2"], KEYS)
    with pytest.raises(ValueError, match="as key-1, key-2") as error:
        check_weighted(["key-2", name], KEYS)
    assert name not in str(error.value)


def test_weights_for_a_key_that_is_given_twice_are_refused():
    with pytest.raises(ValueError, match="one key twice"):
        check_weighted(["key-2"], [KEYS[0]] * 2)


@pytest.mark.slow
def test_a_light_key_passes_a_flood(start_server, tmp_path):
    flags = (
        "--scheduling_policy=fair",
        '--tenant_weights={"key-2": 3}',
        f"--trace_file={tmp_path / 'trace'}",
    )
    flood, light = ({"Authorization": f"Bearer {key}"} for key in KEYS)
    with start_server(*flags, "--api_key", *KEYS) as server:
        running = server.send("/v1/completions", ENDLESS | {"n": NUM_SLOTS}, flood)
        server.wait_for_load(running=NUM_SLOTS)
        queued = server.send("/v1/completions", {"prompt": "Hi", "max_tokens": 1}, flood)
        server.wait_for_load(running=NUM_SLOTS, waiting=1)
        message = {"max_tokens": 2, "messages": [{"role": "user", "content": "Hi"}]}
        assert call(server, "/v1/messages", message, {"x-api-key": KEYS[1]}).status == 200
        assert not has_answered(queued)
        assert call(server, "/v1/completions", {"prompt": "Hi", "tenant": "key-1"}, light).status == 400
        shown = server.send("/metrics", None, {}).getresponse().read().decode() + server.log
        running.close()
        queued.close()
    trace = (tmp_path / "trace").read_text()
    assert "tenant key-2, of weight 3" in trace and "tenant key-1, of weight 1" in trace
    assert "secret" not in trace + shown
