"""What stands between a client and the routes, and what all three protocols must do alike."""

import http.client
import re
import ssl

import pytest
import trustme

from benchmarks.server_process import wait_for
from tests.support.agent import ORIGIN, TEMPLATE
from tests.support.servers import AUTH, call, read

HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/chat/completions": {"messages": HI},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI, "max_tokens": 30_000},
}
by_protocol = pytest.mark.parametrize("route", BODIES)


@pytest.mark.parametrize(
    "route",
    [*BODIES, "/v1/messages/count_tokens", "/v1/responses/x", "/load", "/tokenizer_info", "/llm/version"],
)
def test_every_route_needs_one_of_the_keys(agent_server, route):
    body = BODIES.get(route.removesuffix("/count_tokens"))
    assert call(agent_server, route, body, {"x-api-key": "othe"}).status == 401
    for headers in ({"x-api-key": "other"}, AUTH):
        assert call(agent_server, route, body, headers).status != 401


@by_protocol
def test_a_body_past_the_limit_is_refused(agent_server, route):
    assert call(agent_server, route, b"", AUTH | {"Content-Length": str(5 << 20)}).status == 413


@by_protocol
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages(agent_server, route, stream):
    endless = {"stream": stream, "ignore_eos": True, "logit_bias": {"97": 100}}
    connection = agent_server.send(route, BODIES[route] | endless, AUTH)
    wait_for(lambda: call(agent_server, "/load").json == {"server_load": 1})
    connection.close()
    wait_for(lambda: call(agent_server, "/load").json == {"server_load": 0})
    assert agent_server.metrics()("vllm:kv_cache_pages", state="held") == 0


@by_protocol
@pytest.mark.parametrize(("fields", "label"), [({"priority": -2}, "-2"), ({"service_tier": "flex"}, "1")])
def test_priority_reaches_the_scheduler(agent_server, route, fields, label):
    def count():
        return agent_server.metrics()("vllm:time_to_first_token_seconds_count", priority=label)

    before = count()
    assert call(agent_server, route, BODIES[route] | fields).status == 200
    assert count() == before + 1


def test_routers_find_the_caches_size_under_vllms_name(agent_server):
    metric = agent_server.metrics()
    assert metric("vllm:cache_config_info", block_size="16", num_gpu_blocks="2048") == 1
    assert metric("pagejax:cache_config_info") == 0


def test_the_root_path_may_be_there_or_not(agent_server):
    assert [call(agent_server, f"{root}/health", headers={}).status for root in ("", "/llm")] == [200, 200]
    assert call(agent_server, "/llm/v1/models").json["data"][1]["id"] == "alias"
    assert call(agent_server, "/llm/v1/messages", {}).json["type"] == "error"


def test_only_a_named_origin_passes_a_preflight(agent_server, server):
    def allowed(target, origin):
        connection = http.client.HTTPConnection("127.0.0.1", target.port)
        asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        connection.request("OPTIONS", "/v1/responses", headers={"Origin": origin, **asks})
        with connection.getresponse() as response:
            return response.getheader("access-control-allow-origin")

    assert allowed(agent_server, ORIGIN) == ORIGIN
    assert allowed(agent_server, "https://other.example") is None is allowed(server, ORIGIN)


def test_the_log_has_dates_and_keeps_a_clients_text_on_its_line(agent_server):
    call(agent_server, "/no%0Asuch?key=secret", headers=AUTH | {"X-Request-Id": "my id"})
    line = r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d INFO 127.0.0.1 GET /no%0Asuch 404 [\d.]+ s my%20id$"
    wait_for(lambda: re.search(line, agent_server.log, re.MULTILINE))
    assert "enforce_eager changes nothing" in agent_server.log
    assert "secret" not in agent_server.log and "%|" not in agent_server.log


def test_tokenizer_info_has_the_template_in_use(agent_server):
    info = call(agent_server, "/tokenizer_info").json
    assert (info["chat_template"], info["eos_token"]) == (TEMPLATE, "<|im_end|>") and info["tokenizer_class"]


@pytest.mark.slow
def test_https_with_client_certificates(start_server, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context()
    own = authority.issue_cert("127.0.0.1")
    files = {
        "ca_certs": authority.cert_pem,
        "certfile": own.cert_chain_pems[0],
        "keyfile": own.private_key_pem,
    }
    for name, blob in files.items():
        blob.write_to_path(tmp_path / name)
    authority.configure_trust(context)
    with start_server("--ssl-cert-reqs=2", *(f"--ssl_{name}={tmp_path / name}" for name in files)) as server:

        def health():
            connection = http.client.HTTPSConnection("127.0.0.1", server.port, context=context)
            connection.request("GET", "/health")
            return read(connection).status

        with pytest.raises(OSError):
            health()
        authority.issue_cert("client.example").configure_cert(context)
        assert health() == 200
