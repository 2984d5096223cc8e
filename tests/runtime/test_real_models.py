"""Published weights give transformers' greedy tokens, which tests/models/make_fixtures.py recorded."""

import json

import pytest

from pagejax import LLM
from tests.support.engines import ROOT, SMOLLM2, generate, greedy

pytestmark = [pytest.mark.optimised, pytest.mark.slow]

MODELS = {"smollm2": SMOLLM2, "gpt2": "openai-community/gpt2"}


@pytest.mark.parametrize(
    ("name", "backend"), [("smollm2", "xla"), ("smollm2", "triton"), ("smollm2", "tpu"), ("gpt2", "xla")]
)
def test_greedy_tokens_equal_transformers(name, backend):
    cases = json.loads((ROOT / f"tests/models/fixtures/{name}_greedy.json").read_text())
    if backend != "xla":
        cases = cases[1:2]  # thirty layers are slow in an interpreter
    sizes = {"num_pages": 16, "max_num_seqs": 1, "max_num_batched_tokens": 16}
    with LLM(MODELS[name], dtype="float32", attention_backend=backend, **sizes) as llm:
        outputs = generate(llm, [case["prompt"] for case in cases], greedy(24))
    for output, case in zip(outputs, cases, strict=True):
        assert output.prompt_token_ids == case["prompt_token_ids"]
        assert output.outputs[0].token_ids == case["token_ids"]
