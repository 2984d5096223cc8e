"""vLLM's command lines: each flag works, is accepted with its reason, or is refused with what to use."""

import logging
import shlex
from pathlib import Path

import pytest
from absl import flags

from pagejax import LoRARequest
from pagejax.runtime.cli import serve
from pagejax.runtime.cli.arguments import parse
from pagejax.runtime.cli.engine_flags import engine_options
from pagejax.runtime.cli.server_flags import server_options
from pagejax.runtime.server.environment import guarded
from pagejax.runtime.values import vllm_settings

KEY = "s3cr3t"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """All the options of a command line, with `file` as the file named f."""
    monkeypatch.chdir(tmp_path)

    def start(command, file="", encoding="utf-8"):
        Path("f").write_bytes(file.encode(encoding))
        flag_values = flags.FlagValues()
        serve.define_flags(flag_values)
        engine = engine_options(flag_values, parse(shlex.split(command), flag_values))
        server = guarded(server_options(flag_values, engine), {}, is_multi_process=False)
        own = {"port": flag_values.port, "tenant_salt": None}  # which is random
        return vars(server) | vars(server.chat) | vars(engine) | own

    return start


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("m --max-model-len 32k", {"max_model_len": 32000}),
        ("m --max-model-len 25.5K", {"max_model_len": 26112}),
        ("m --max-num-batched-tokens 8K", {"max_num_batched_tokens": 8192}),
        ("m --max-model-len auto", {"max_model_len": None}),
        ("m --max-model-len -1", {"max_model_len": None}),
        ("m --served-model-name a b,c --api-key k l", {"model_names": ("a", "b,c"), "api_keys": ("k", "l")}),
        ("--served_model_name a,b m", {"model": "m", "model_names": ("a", "b")}),
        ("--api_key k m --port 1", {"model": "m", "api_keys": ("k",)}),
        ("--api_key k l --model m", {"model": "m", "api_keys": ("k", "l")}),
        ("m --api-key old older --api-key new", {"api_keys": ("new",)}),
        ("m -tp 2 -pp 1 -ep -O3 -q fp8", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        (
            "m --load-format safetensors --kv-cache-dtype fp8_e4m3",
            {"load_format": "auto", "kv_cache_dtype": "fp8"},
        ),
        (
            """m -sc '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4}'""",
            {"num_speculative_tokens": 3},
        ),
        ("m --hf-overrides.a.b=1 --hf-overrides.c x", {"hf_overrides": {"a": {"b": 1}, "c": "x"}}),
        ("""m --allowed-origins '["https://a", "*"]'""", {"allowed_origins": ["https://a", "*"]}),
        (
            "m --generation-config vllm --disable-log-stats",
            {"generation_config": {}, "log_interval_seconds": 0},
        ),
        ("m --chat-template '{{ messages }} # --port'", {"chat_template": "{{ messages }} # --port"}),
        (
            """m --enable-lora --max-loras 8 --lora-target-modules q_proj v_proj
            --lora-modules a=b=c '{"name": "d", "path": "e", "base_model_name": "f"}'""",
            {
                "max_loras": 8,
                "lora_target_modules": ("q_proj", "v_proj"),
                "lora_modules": [LoRARequest("a", 1, "b=c"), LoRARequest("d", 2, "e", "f")],
            },
        ),
        ("m --root-path llm/ --metrics-prefix vllm:", {"root_path": "/llm", "metrics_prefix": "vllm"}),
    ],
)
def test_it_means_what_it_does_to_vllm(start, command, expected):
    options = start(command)
    assert {name: options[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("--pipeline-parallel-size 2", "use tensor_parallel_size"),
        ("--no-enable-chunked-prefill", "always cut"),
        ("--limit-mm-per-prompt '{}'", "text only"),
        (f"--hf-token {KEY}", r"\$HF_TOKEN"),
        ("--max-model-len 1.5", "max_model_len must be an integer"),
        (
            """--speculative-config '{"method": "eagle", "num_speculative_tokens": 3}'""",
            "only .method.: .ngram",
        ),
        ("--hf-overrides {a:1}", "no JSON"),
        ("--reasoning-parser nope", "reasoning_parser must be one of auto, deepseek_r1"),
        ("""--override-generation-config '{"temprature": 1}'""", "not temprature"),
        ("--generation-config nowhere", "a folder with"),
        ("--chat-template nowhere.jinja", "nowhere.jinja"),
        ("--chat-template '{% for m in messages %}'", "line 1: Unexpected end"),
        ("--lora-modules a=b", "without --enable_lora"),
        ("--enable-lora", "without --lora_modules"),
        ("--enable-lora --lora-modules path", "takes name=path"),
        ("""--enable-lora --lora-modules '{"name": "a", "pth": "b"}'""", "takes name=path"),
        ("--enable-lora --lora-modules m=path", "two models have the name 'm'"),
        ("--ssl-keyfile f", "without --ssl_certfile"),
        ("--ssl-certfile ''", "no file"),
        (f"--api-key {KEY} ''", "is empty"),
    ],
)
def test_a_refusal_says_what_to_do(start, command, cause):
    with pytest.raises((flags.Error, ValueError), match=cause) as error:
        start(f"m {command}")
    assert KEY not in str(error.value)


def test_an_accepted_flag_logs_why_it_changes_nothing(start, caplog):
    with caplog.at_level(logging.INFO):
        assert start("m --trust-remote-code --enable-auto-tool-choice") == start("m")
    assert [message.split()[0] for message in caplog.messages] == [
        "trust_remote_code",
        "enable_auto_tool_choice",
    ]


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_config_file_yields_to_the_command_line(start, encoding, end):
    lines = [
        *("# ours", "model: m", "port: 1", "tensor-parallel-size: 4", "api-key: 0123  # a comment", "seed:"),
        *("served_model_name: [a, 1.10]", "no-enable-prefix-caching: yes", "enforce-eager: True"),
        *("hf-overrides:", "  rope_scaling: {factor: 4.0}", """override-generation-config: '{"top_k": 5}'"""),
    ]
    options = start("-tp 2 --config f", end.join(lines), encoding)
    command = """m --port 1 -tp 2 --api-key 0123 --served-model-name a 1.10 --no-enable-prefix-caching
        --hf-overrides.rope_scaling.factor 4.0 --override-generation-config.top_k 5"""
    assert options == start(command)
    assert start("other --config f", "model: m")["model"] == "other"


@pytest.mark.parametrize(("given", "in_file"), [("page-size", "block-size"), ("block-size", "page-size")])
def test_the_command_line_wins_under_either_name_of_a_flag(start, given, in_file):
    assert start(f"m --{given} 32 --config f", f"{in_file}: 64")["page_size"] == 32


def test_a_nested_value_of_a_config_file_reads_as_in_json(start):
    text = "hf-overrides: {rope_theta: 1e6, eps: 1.5E-6, name: '1e6', day: 2025-01-31}"
    expected = {"rope_theta": 1e6, "eps": 1.5e-6, "name": "1e6", "day": "2025-01-31"}
    assert start("m --config f", text)["hf_overrides"] == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"api-key: {KEY}\napi_key: other", "line 2: this would replace"),
        ("tp: 2\ntensor-parallel-size: 4", "line 2: this would replace"),
        ("enable-prefix-caching: true\nno-enable-prefix-caching: true", "line 2: this would replace"),
        ("hf-overrides:\n  a: 1\n  a: 2", "f, line 2: the key 'a' has two values"),
        (f"api-key:{KEY}", "name: value"),
        (f"port: 1\n\tapi-key: {KEY}", "line 2: this is not valid YAML"),
        (f"port: 1\n---\napi-key: {KEY}", "not valid YAML"),
        (f"server:\n  api-key: {KEY}", "line 1: unknown flag --server"),
        ("api-key:", "is empty"),
        ("api-key: []", "is empty"),
        ("api-key: ${KEY}", "expands no variables"),
        ("port: [1, 2]", "takes one value"),
        ("port: eighty", "line 1"),
    ],
)
def test_a_config_file_that_could_lose_a_key_is_refused(start, text, cause):
    with pytest.raises((flags.Error, ValueError), match=cause) as error:
        start("m --config f", text)
    assert KEY not in str(error.value)


def test_the_manual_has_every_accepted_and_refused_flag():
    manual = (Path(__file__).parents[3] / "docs" / "vllm.md").read_text().replace("-", "_")
    patterns = [pattern for group in vllm_settings.REFUSED.values() for pattern in group.split()]
    names = [*vllm_settings.ENGINE_ALREADY, *vllm_settings.SERVER_ALREADY, *patterns]
    assert [name for name in names if f"`{name}`" not in manual] == []
