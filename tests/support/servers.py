import json
import select
import shutil

import numpy as np
import openai
import pytest
from safetensors.numpy import load_file, save_file

from benchmarks.server_process import ServerProcess
from tests.support.tiny import CHAT_TEMPLATE, EOS_TOKEN_ID, write_json, write_tiny_checkpoint

API_KEY = "test-key"
AUTH = {"Authorization": f"Bearer {API_KEY}"}
MAX_MODEL_LEN = 32768
NAN_TOKEN_ID = 256  # <|endoftext|>
DEFAULT_TOP_K = 5
NUM_SLOTS = 4  # over both ranks
ENGINE_OPTIONS = {"data_parallel_size": 2, "max_num_seqs": 2, "max_num_batched_tokens": 16, "num_pages": 2048}
ENGINE_FLAGS = tuple(f"--{name}={value}" for name, value in ENGINE_OPTIONS.items())
ENDLESS = {"prompt": "Go on", "max_tokens": MAX_MODEL_LEN - 100, "ignore_eos": True, "temperature": 0}
ENDLESS["logit_bias"] = {"97": 100}
# With this as its last turn, a conversation's prompt is all that the template was given.
SHOW = {"role": "user", "content": "", "name": "show"}
_TEMPLATE = (
    "{% if messages[-1].name == 'show' %}{{ [messages[:-1], tools] | tojson }}"
    "{% else %}" + CHAT_TEMPLATE + "{% endif %}"
)


def change_json(path, **fields):
    write_json(path, json.loads(path.read_text()) | fields)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    folder = write_tiny_checkpoint(
        tmp_path_factory.mktemp("tiny"), num_hidden_layers=1, max_position_embeddings=MAX_MODEL_LEN
    )
    write_json(folder / "generation_config.json", {"eos_token_id": EOS_TOKEN_ID, "top_k": DEFAULT_TOP_K})
    change_json(folder / "tokenizer_config.json", chat_template=_TEMPLATE)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][NAN_TOKEN_ID] = np.nan
    tensors["lm_head.weight"][NAN_TOKEN_ID] = 0  # never among the likeliest
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="session")
def start_server(checkpoint, compilation_cache, tmp_path_factory):
    """All servers have the same shapes, so only the first one compiles."""

    def start(*flags, env=None, generation_config=None, **options):
        folder = checkpoint
        if generation_config:
            folder = shutil.copytree(checkpoint, tmp_path_factory.mktemp("tiny"), dirs_exist_ok=True)
            change_json(folder / "generation_config.json", **generation_config)
        variables = {"JAX_COMPILATION_CACHE_DIR": str(compilation_cache), "JAX_LOG_COMPILES": "1"}
        return ServerProcess(str(folder), *ENGINE_FLAGS, *flags, env=variables | (env or {}), **options)

    return start


@pytest.fixture(scope="session")
def server(start_server):
    flags = ("--served_model_name=tiny,alias", "--log_interval_seconds=0.5")
    with start_server(*flags, env={"VLLM_API_KEY": f"{API_KEY}\n"}) as server:
        yield server
        # Whatever the tests have sent, none of it may have made the server compile or stumble.
        serving = server.log.partition("Serving tiny")[2]
        assert "Compiling" not in serving and "Traceback" not in serving, serving[-5000:]


def connect(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=API_KEY, max_retries=0, timeout=120)


@pytest.fixture(scope="session")
def client(server):
    with connect(server) as client:
        yield client


def strict_json(data):
    return json.loads(data, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def read(connection):
    """The response, with `json` (the body) or `events` (the chunks of a stream) added."""
    response = connection.getresponse()
    data = response.read()
    connection.close()
    if response.getheader("content-type", "").startswith("text/event-stream"):
        *events, rest = data.split(b"\n\n")
        assert rest == b"" and (data.startswith(b"event: ") or events.pop() == b"data: [DONE]")
        response.events = [strict_json(event.partition(b"data: ")[2]) for event in events]
    else:
        response.json = strict_json(data) if data else None
    return response


def call(server, path, body=None, headers=AUTH):
    return read(server.send(path, body, headers))


def rendered(server, messages, **fields):
    tokens = call(server, "/tokenize", {"messages": messages, **fields}).json["tokens"]
    return call(server, "/detokenize", {"tokens": tokens}).json["prompt"]


def has_answered(connection):
    return bool(select.select([connection.sock], [], [], 0)[0])
