"""Each format, as its own writer packs it, gives transformers' answers on the dequantised weights."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import deserialize

from pagejax.models import load_model, open_model, save_checkpoint
from pagejax.models.causal_lm import flatten
from pagejax.pallas_kernels.matmul.quantized.weight import QuantizedWeight
from tests.models.loading.quantized.cases import (
    CASES,
    PACKED_FILE,
    assert_recorded,
    edit_config,
    edit_tensors,
    write_case,
)
from tests.models.reference import KEPT_LOGITS, TOKEN_IDS
from tests.models.running import make_mesh
from tests.models.tiers import slow_except
from tests.support.engines import generate, greedy, small_llm
from tests.support.quantized import assert_same, dequantized

_FUSED, _TENSOR = {"fuse_weights": True}, {"tensor_parallel_size": 2}
_EXPERT = {"enable_expert_parallel": True}
# The other cases give the engine no form that these do not.
ENGINES = {
    "ct_fp8_tensor": _TENSOR | _FUSED,
    "ct_fp8_channel": _FUSED,
    "ct_fp8_block_phi": _TENSOR | _FUSED,
    "ct_w8a8_experts": _TENSOR,
    "ct_w4a16": _TENSOR,
    "ct_w4a16_asymmetric_experts": _TENSOR,
    "ct_w4a16_kimi_experts": _TENSOR | _EXPERT,
    "ct_mixed": _FUSED,
    "fp8_block_experts": _TENSOR,
    "fp8_deepseek_experts": {"data_parallel_size": 2} | _EXPERT,
    "fp8_qwen3_5": _TENSOR | _FUSED,
    "fp8_static_experts": _TENSOR | _EXPERT,
    "awq": _TENSOR | _FUSED,
    "awq_experts": _TENSOR | _EXPERT,
    "gptq_reordered": _TENSOR | _FUSED,
    "gptq_reordered_experts": _TENSOR,
    "gptq_dynamic": _TENSOR,
    "mxfp4_experts": _TENSOR,
}
# What may say nothing, and MLA's one matrix that is held as floats.
DROPPED = r"g_idx|qzeros|weight_shape|bias|[kv]_scale|kv_b_proj"


def prompt_logprobs(llm):
    (output,) = generate(llm, [TOKEN_IDS.tolist()], greedy(1, prompt_logprobs=0))
    return [own[token].logprob for own, token in zip(output.prompt_logprobs[1:], TOKEN_IDS[1:], strict=True)]


@pytest.mark.parametrize("case", slow_except(["ct_fp8_block_phi", "gptq_reordered", "mxfp4_experts"], CASES))
def test_the_dense_forward(packed_folder, case):
    logits = load_model(packed_folder(case))(TOKEN_IDS[None])[0]
    assert_recorded(np.asarray(logits)[:, KEPT_LOGITS], case, "logits")


@pytest.mark.parametrize("case", slow_except(["awq"], ENGINES))
def test_the_engine(packed_folder, case):
    llm = small_llm(packed_folder(case), max_num_batched_tokens=8, **ENGINES[case])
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


# Only the file of that one shows that a block is cut.
@pytest.mark.parametrize("case", [case for case in CASES if case != "ct_fp8_block_phi"])
def test_without_files_the_config_gives_the_same_forms(packed_folder, case):
    def forms(source):
        params = source.bind(make_mesh(1, 2), jnp.bfloat16).abstract_params
        return flatten(jax.tree.map(lambda x: (x.shape, x.dtype, x.sharding), params))

    folder = packed_folder(case)
    assert forms(open_model(folder, "dummy")) == forms(open_model(folder))


def test_all_experts_in_one_tensor_as_transformers_holds_them(packed_folder, tmp_path):
    def join(tensors):
        prefix = "model.layers.0.mlp.experts"
        for fused, parts in {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.items():
            for end, own in {"": "weight", "_scale_inv": "weight_scale_inv"}.items():
                experts = [[tensors.pop(f"{prefix}.{n}.{part}.{own}") for part in parts] for n in range(4)]
                tensors[f"{prefix}.{fused}{end}"] = np.stack([np.concatenate(each) for each in experts])

    edit_tensors(write_case(tmp_path, "fp8_block_experts"), join)
    assert_same(load_model(tmp_path).params, load_model(packed_folder("fp8_block_experts")).params)


def test_a_text_model_beside_a_vision_tower(packed_folder, tmp_path):
    def nest(tensors):
        tensors |= {f"language_model.{name}": tensors.pop(name) for name in list(tensors)}
        tensors["vision_tower.patch_conv.weight"] = np.zeros(4, np.int8)

    edit_tensors(write_case(tmp_path, "fp8_ministral"), nest)
    text = json.loads((tmp_path / "config.json").read_text())
    names = {"architectures": ["Mistral3ForConditionalGeneration"], "model_type": "mistral3"}
    edit_config(tmp_path, **names, text_config=text | {"quantization_config": None})
    assert_same(load_model(tmp_path).params, load_model(packed_folder("fp8_ministral")).params)


@pytest.mark.parametrize(
    "case", slow_except(["gptq_dynamic"], ["gptq_dynamic", "fp8_ministral", "mxfp4_experts"])
)
def test_a_save_keeps_the_packed_weights(packed_folder, tmp_path, case):
    source = open_model(packed_folder(case))
    save_checkpoint(source, params := load_model(source).params, tmp_path / "saved")
    assert_same(load_model(tmp_path / "saved").params, params)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["mxfp4_experts", "fp8_deepseek_experts", "awq_qwen3_next"])
def test_an_export_has_the_floats_and_no_longer_says_that_it_is_quantised(packed_folder, tmp_path, case):
    source = open_model(packed_folder(case))
    params = load_model(source, dtype=source.dtype).params
    save_checkpoint(source, params, tmp_path, format="huggingface")
    exported = open_model(tmp_path)
    assert "quantization_config" not in exported.config
    assert_same(load_model(exported, dtype=exported.dtype).params, dequantized(params))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["fp8_static_experts", "mxfp4_experts"])
def test_dummy_weights_load_in_the_forms_of_the_config(packed_folder, case):
    dummy, real = (load_model(open_model(packed_folder(case), kind)) for kind in ("dummy", "auto"))
    assert jax.tree.structure(dummy.params) == jax.tree.structure(real.params)
    assert 0.1 < np.std(dummy(TOKEN_IDS[None])) < 10
