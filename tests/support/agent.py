"""A tiny Llama that thinks, calls a tool and answers: each phrase is a token, which predicts the next."""

import itertools
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from benchmarks.server_process import ServerProcess
from tests.support.servers import API_KEY, ENGINE_FLAGS, NAN_TOKEN_ID
from tests.support.tiny import CHAT_TEMPLATE, EOS_TOKEN_ID, write_json

MUSING = 'Maybe <tool_call>{"name": "clock", "arguments": {}}</tool_call>? No.'
THOUGHT, ANSWER, HURRIED, PREAMBLE = "Let me think. Easy.", "It is sunny.", "In short, sunny.", "One moment."
# The template ends with the first of one of these.
_SCRIPTS = (
    ("\n\t", MUSING[:-3], "No.</think>", "\n\nOne ", "moment.\n", '<tool_call>\n{"name": "weather", '),
    ('<tool_call>\n{"name": "weather", ', '"arguments": {"city": "O', 'slo"}}\n</tool_call>'),
    ("\t\n", "Let me", " think.", " Easy.</think>", "\n\n", "It is ", "sunny."),
    ("\t\t", "It is "),
    ("</think>", "In short, ", "sunny."),
)
TEMPLATE = (
    "{% if messages[-1].content == 'show' %}"
    "{{ [messages[:-1], tools, documents or none, verbosity or none, mood, reasoning_effort or none]"
    " | tojson }}"
    "{% else %}" + CHAT_TEMPLATE + "{% if not add_generation_prompt %}"
    "{% elif enable_thinking is false %}{{ '<think></think>\\t\\t' }}"
    "{% elif tools and messages[-1].role == 'user' %}{{ '<think>\\n\\t' }}"
    "{% else %}{{ '<think>\\t\\n' }}{% endif %}{% endif %}"
)
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
CLOSED_CITY = CITY | {"additionalProperties": False}
FUNCTIONS = [
    {"name": "weather", "description": "Of a city.", "parameters": CITY},
    {"name": "clock", "description": "The time.", "parameters": {"type": "object", "properties": {}}},
]
ORIGIN = "https://app.example"


@pytest.fixture(scope="session")
def agent_checkpoint(checkpoint, tmp_path_factory):
    """It has the shapes of `checkpoint`, so their servers share programs."""
    folder = shutil.copytree(checkpoint, tmp_path_factory.mktemp("agent"), dirs_exist_ok=True)
    spec = json.loads((folder / "tokenizer.json").read_text())
    spec["model"] |= {"merges": [], "vocab": dict(list(spec["model"]["vocab"].items())[: EOS_TOKEN_ID + 1])}
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    tokenizer.add_tokens(["<think>", *dict.fromkeys(itertools.chain(*_SCRIPTS))])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "generation_config.json", {"eos_token_id": EOS_TOKEN_ID, "temperature": 5})
    (folder / "agent.jinja").write_text(TEMPLATE)

    tensors = load_file(folder / "model.safetensors")
    for name in tensors:
        tensors[name] = np.full_like(tensors[name], name.endswith("norm.weight"))
    table, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
    table[:, 0], head[EOS_TOKEN_ID, 0], table[NAN_TOKEN_ID] = 1, 2, np.nan
    pairs = [pair for script in _SCRIPTS for pair in itertools.pairwise(map(tokenizer.token_to_id, script))]
    for axis, (token, successor) in enumerate(pairs, 1):
        table[token, axis], head[successor, axis] = 1, 5
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="session")
def agent_server(agent_checkpoint, compilation_cache, tmp_path_factory):
    """Started as one would start vLLM."""
    config = tmp_path_factory.mktemp("config") / "config.yaml"
    config.write_text(
        "max-logprobs: 20\nport: 1\ntrust-remote-code: true\nmetrics-prefix: vllm\n"
        f"default-chat-template-kwargs:\n  mood: calm\nallowed-origins:\n  - {ORIGIN}\n"
    )
    command = f"""
        {agent_checkpoint} --served-model-name agent alias --api-key other {API_KEY} --config {config}
        --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3 --enforce-eager
        --chat-template {agent_checkpoint}/agent.jinja --enable-chunked-prefill --max-model-len 32K -tp 1
        --load-format safetensors --hf-overrides {{"bos_token_id":null}} --generation-config auto
        --override-generation-config {{"temperature":0}} --disable-log-stats --root-path /llm
        --min-priority -2 --max-stored-response-bytes 20000
    """
    environment = {"JAX_COMPILATION_CACHE_DIR": str(compilation_cache)}
    with ServerProcess(*command.split(), *ENGINE_FLAGS, env=environment) as server:
        yield server
        assert "Traceback" not in server.log, server.log[-5000:]
