"""Each format, as its own writer packs it, gives transformers' answers on the dequantised weights."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import deserialize

from pagejax.models import load_model, open_model
from pagejax.models.causal_lm import flatten
from pagejax.pallas_kernels.matmul.quantized.weight import QuantizedWeight
from tests.models.loading.quantized.cases import CASES, PACKED_FILE, assert_recorded
from tests.models.reference import KEPT_LOGITS, TOKEN_IDS
from tests.models.running import make_mesh
from tests.models.tiers import slow_except
from tests.support.engines import generate, greedy, small_llm
from tests.support.quantized import assert_same

TENSOR, EXPERT = {"tensor_parallel_size": 2}, {"tensor_parallel_size": 2, "enable_expert_parallel": True}
ENGINES = {
    "gptq_reordered_experts": TENSOR,
    "ct_w8a8_experts": TENSOR,
    "awq_experts": EXPERT,
    "fp8_block_experts": {"data_parallel_size": 2, "enable_expert_parallel": True},
    "fp8_static_experts": EXPERT,
    "ct_w4a16_asymmetric_experts": TENSOR,
}

# What may say nothing, and MLA's one matrix that is held as floats.
DROPPED = r"g_idx|qzeros|weight_shape|bias|[kv]_scale|kv_b_proj"


def prompt_logprobs(llm):
    (output,) = generate(llm, [TOKEN_IDS.tolist()], greedy(1, prompt_logprobs=0))
    return [own[token].logprob for own, token in zip(output.prompt_logprobs[1:], TOKEN_IDS[1:], strict=True)]


@pytest.mark.parametrize("case", slow_except(["awq", "ct_w4a16", "gptq_reordered"], CASES))
def test_the_dense_forward(packed_folder, case):
    logits = load_model(packed_folder(case))(TOKEN_IDS[None])[0]
    assert_recorded(np.asarray(logits)[:, KEPT_LOGITS], case, "logits")


@pytest.mark.parametrize("case", slow_except(["fp8_block_experts"], CASES))
def test_the_engine(packed_folder, case):
    llm = small_llm(packed_folder(case), max_num_batched_tokens=8, **ENGINES.get(case, TENSOR))
    assert_recorded(prompt_logprobs(llm), case, "logprobs")


@pytest.mark.parametrize("case", CASES)
def test_the_layers_take_the_bytes_that_they_have_in_the_file(packed_folder, case):
    folder = packed_folder(case)
    weights = flatten(open_model(folder).bind(make_mesh(), jnp.bfloat16).load_params())
    packed = [weight for weight in weights.values() if isinstance(weight, QuantizedWeight)]
    on_device = sum(array.nbytes for array in jax.tree.leaves(packed))
    stored = {name: len(x["data"]) for name, x in deserialize((folder / PACKED_FILE).read_bytes())}
    in_file = sum(size for name, size in stored.items() if "kv_b_proj" not in name)
    essential = sum(size for name, size in stored.items() if not re.search(DROPPED, name))
    assert essential <= on_device <= 1.05 * in_file


@pytest.mark.parametrize("case", CASES)
def test_each_device_reads_its_own_part(packed_folder, case):
    source = open_model(packed_folder(case))
    whole = load_model(source).params
    for expert_parallel in {False, "experts" in case}:
        assert_same(source.bind(make_mesh(2, 2), jnp.float32, expert_parallel).load_params(), whole)


@pytest.mark.parametrize("case", CASES)
def test_without_files_the_config_gives_the_same_forms(packed_folder, case):
    def forms(source):
        params = source.bind(make_mesh(1, 2), jnp.bfloat16).abstract_params
        return flatten(jax.tree.map(lambda x: (x.shape, x.dtype, x.sharding), params))

    folder = packed_folder(case)
    assert forms(open_model(folder, "dummy")) == forms(open_model(folder))
