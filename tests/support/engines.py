"""What the engine's tests share: prompts, the dense model as an oracle, and the binary."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

from pagejax import LLM, SamplingParams

ROOT = Path(__file__).parents[2]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Few buckets, and pages so small that short prompts span several.
SMALL = {"page_size": 4, "max_num_seqs": 4, "max_num_batched_tokens": 16, "headroom_pages": 0}


def small_llm(folder, **options):
    return LLM(folder, **SMALL | options)


def with_drafts(count=3, **config):
    """The options of an engine that always drafts: a tiny model's timings would decide nothing repeatably."""
    source = {} if "model" in config else {"method": "ngram"}
    return {"speculative_config": {"num_speculative_tokens": count, "adaptive": False} | source | config}


def prompt(seed, length):
    return np.random.RandomState(seed).randint(0, 256, length).tolist()


def greedy(max_tokens, **options):
    return SamplingParams(**{"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True} | options)


def generate(llm, prompts, params, **keywords):
    return llm.generate(prompts, params, use_tqdm=False, **keywords)


def tokens_of(outputs):
    return [sample.token_ids for output in outputs for sample in output.outputs]


def drain(engine):
    """Steps to the end. Returns the final outputs by id, in the order in which they ended."""
    finished = {}
    for _ in range(2000):
        for output in engine.step():
            if output.finished:
                assert output.request_id not in finished
                finished[output.request_id] = output
        if not engine.has_unfinished_requests():
            return finished
    raise AssertionError("The requests did not end.")


def dense_logits(model, token_ids):
    """[len(token_ids), vocab] from the training forward, which knows nothing of pages."""
    padded = np.zeros((1, -(-len(token_ids) // 128) * 128), np.int32)
    padded[0, : len(token_ids)] = token_ids
    with jax.default_matmul_precision("highest"):
        return np.asarray(model(padded))[0, : len(token_ids)].astype(np.float64)


def output_logits(model, output, sample=0):
    """The logits from which each generated token was chosen."""
    all_tokens = output.prompt_token_ids + output.outputs[sample].token_ids
    return dense_logits(model, all_tokens)[len(output.prompt_token_ids) - 1 : -1]


def assert_greedy(model, outputs, length):
    for output in outputs:
        assert len(output.outputs[0].token_ids) == length
        assert output.outputs[0].token_ids == output_logits(model, output).argmax(-1).tolist()


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@contextlib.contextmanager
def compilations():
    """Yields a list that gets an entry for each program that JAX compiles."""
    seen = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def binary(*arguments, cache, **variables):
    """The keywords of `subprocess` that run `pagejax`, which then arranges its own devices."""
    inherited = {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}
    own = {"PYTHONPATH": str(ROOT / "src"), "JAX_COMPILATION_CACHE_DIR": str(cache), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "pagejax", *map(str, arguments)]
    return {"args": command, "env": inherited | own | variables, "text": True}


def run_binary(*arguments, cache, **variables):
    return subprocess.run(**binary(*arguments, cache=cache, **variables), capture_output=True, timeout=600)
