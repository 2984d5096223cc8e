"""Tiny quantised checkpoints. make_fixtures.py packs their layers and records transformers' answers."""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from pagejax.models.loading.safetensors_files import open_tensors
from tests.models.reference import FIXTURES
from tests.support.tiny import write_json, write_tiny_checkpoint

FOLDER = FIXTURES / "quantized"
ANSWERS = FOLDER / "transformers.npz"
PACKED_FILE = "model-quantized.safetensors"

# Two shards cut a width of 96 inside a group of 32, and a block of 64 overhangs it.
_SIZES = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 96}
_DENSE = ("llama", _SIZES)
_BIASED = ("qwen2", {**_SIZES, "use_sliding_window": False, "tie_word_embeddings": True})
_TWO_LAYERS = ("llama", {**_SIZES, "num_hidden_layers": 2, "intermediate_size": 64})
_EXPERTS = ("qwen3_moe", {**_SIZES, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64})
_MIXTRAL = ("mixtral", {**_SIZES, "num_local_experts": 4, "intermediate_size": 32})
_PHI = (
    "phi3",
    {**_SIZES, "hidden_size": 64, "rope_scaling": None, "original_max_position_embeddings": 512},
)
_MINISTRAL = ("ministral3", {**_SIZES, "intermediate_size": 32})
_GPT_OSS = ("gpt_oss", {**_SIZES, "layer_types": ["sliding_attention"], "num_local_experts": 4})
_DEEPSEEK = (
    "deepseek_v3",
    {**_SIZES, "num_key_value_heads": 4, "q_lora_rank": 32, "first_k_dense_replace": 0}
    | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2},
)
_HYBRID = {**_SIZES, "num_hidden_layers": 2, "intermediate_size": 32}
_HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_GPT2 = ("gpt2", {"n_layer": 1, "n_head": 4, "n_embd": 64, "n_inner": 64})

_FP8, _INT8 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 8}
_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
_BY_TOKEN = {"strategy": "token", "dynamic": True}


def _group(weights, inputs=None, targets=("Linear",)):
    return {"targets": list(targets), "weights": weights, "input_activations": inputs}


def _compressed(*groups, ignore=("lm_head",)):
    groups = {f"group_{number}": group for number, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": list(ignore)}


def _gptq(**settings):
    return {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False, **settings}


def _fp8(**settings):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", **settings}


_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
_GPT_OSS_FLOATS = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
_NO_ROUTER = ("lm_head", "re:.*gate$")

# The family and its sizes, the settings for the writer, and a pattern of the layers that it is to leave.
CASES = {
    "ct_fp8_tensor": (*_DENSE, _compressed(_group({**_FP8, "strategy": "tensor"}, _FP8)), None),
    "ct_fp8_channel": (
        *_BIASED,
        _compressed(_group({**_FP8, "strategy": "channel"}, {**_FP8, **_BY_TOKEN})),
        None,
    ),
    "ct_fp8_block_phi": (
        *_PHI,
        _compressed(
            _group(
                {**_FP8, "strategy": "block", "block_structure": [64, 32]},
                {**_FP8, "strategy": "group", "group_size": 32, "dynamic": True},
            )
        ),
        None,
    ),
    "ct_w8a8_experts": (
        *_MIXTRAL,
        _compressed(_group({**_INT8, "strategy": "channel"}, {**_INT8, **_BY_TOKEN}), ignore=_NO_ROUTER),
        None,
    ),
    "ct_w4a16": (*_DENSE, _compressed(_group(_INT4, targets=["Linear", "Embedding"]), ignore=[]), None),
    "ct_w4a16_asymmetric_experts": (
        *_EXPERTS,
        _compressed(_group({**_INT4, "symmetric": False}), ignore=_NO_ROUTER),
        None,
    ),
    "ct_w4a16_reordered": (*_DENSE, _compressed(_group({**_INT4, "actorder": "group"})), None),
    "ct_w4a16_kimi_experts": (
        *_DEEPSEEK,
        _compressed(_group(_INT4), ignore=[*_NO_ROUTER, "re:.*self_attn.*", "re:.*shared_experts.*"]),
        None,
    ),
    "ct_mixed": (
        *_TWO_LAYERS,
        _compressed(
            _group(_INT4),
            _group({**_INT4, "num_bits": 8, "symmetric": False}, targets=["re:.*(down|v)_proj"]),
            _group({**_FP8, "strategy": "channel"}, targets=["model.layers.0.mlp.down_proj"]),
            ignore=["lm_head", r"re:model\.layers\.1\.self_attn\.[qo]", "model.layers.1.mlp.up_proj"],
        ),
        None,
    ),
    "fp8_block_experts": (*_EXPERTS, _fp8(fmt="e4m3", weight_block_size=[32, 32]), None),
    "fp8_deepseek_experts": (
        *_DEEPSEEK,
        _fp8(weight_block_size=[32, 32], scale_fmt="ue8m0", modules_to_not_convert=["model.layers.*.o_proj"]),
        "o_proj",
    ),
    "fp8_qwen3_5": (
        "qwen3_5_text",
        _HYBRID,
        _fp8(weight_block_size=[32, 32], modules_to_not_convert=["model.language_model.layers.0.mlp"]),
        r"\.0\.mlp",
    ),
    "fp8_ministral": (*_MINISTRAL, _fp8(activation_scheme="static", weight_block_size=None), None),
    "fp8_static_experts": (*_MIXTRAL, _fp8(activation_scheme="static", ignored_layers=["lm_head"]), None),
    "awq": (*_BIASED, _AWQ, None),
    "awq_qwen3_next": ("qwen3_next", {**_HYBRID, "mlp_only_layers": [0, 1]}, _AWQ, None),
    "awq_experts": (*_MIXTRAL, {**_AWQ, "modules_to_not_convert": ["gate", "self_attn"]}, "self_attn"),
    "gptq_phi": (*_PHI, _gptq(), None),
    "gptq_reordered": (*_BIASED, _gptq(sym=False, desc_act=True), None),
    "gptq_reordered_experts": (*_EXPERTS, _gptq(desc_act=True), None),
    "gptq_v2_channel": (*_DENSE, _gptq(checkpoint_format="gptq_v2", sym=False, group_size=-1), None),
    "gptq_dynamic": (
        *_TWO_LAYERS,
        _gptq(
            dynamic={r"-:.*\.1\.self_attn": {}, r"+:.*\.0\.mlp": {"bits": 8, "sym": False, "desc_act": True}}
        ),
        r"\.1\.self_attn",
    ),
    "gptq_gpt2": (*_GPT2, _gptq(), None),
    "mxfp4_experts": (*_GPT_OSS, {"quant_method": "mxfp4", "modules_to_not_convert": _GPT_OSS_FLOATS}, None),
}


def write_floats(folder, case):
    family, sizes, *_ = CASES[case]
    return write_tiny_checkpoint(folder, family, **sizes)


def write_case(folder, case):
    """The quantised layers in one shard, as their writer left them, and the floats in another."""
    folder = write_floats(folder, case)
    shutil.copy(FOLDER / f"{case}.safetensors", folder / PACKED_FILE)
    with safe_open(folder / PACKED_FILE, "numpy") as file:
        packed, notes = file.keys(), file.metadata()
    replaced = json.loads(notes["replaced"])
    floats = {name: x for name, x in load_file(folder / "model.safetensors").items() if name not in replaced}
    (folder / "model.safetensors").unlink()
    save_file(floats, folder / "model-floats.safetensors")
    files = dict.fromkeys(floats, "model-floats.safetensors") | dict.fromkeys(packed, PACKED_FILE)
    write_json(folder / "model.safetensors.index.json", {"weight_map": files})
    edit_config(folder, quantization_config=json.loads(notes["quantization_config"]), torch_dtype="bfloat16")
    return folder


def edit_config(folder, **changes):
    path = Path(folder) / "config.json"
    write_json(path, json.loads(path.read_text()) | changes)


def edit_settings(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_config(folder, quantization_config=settings | changes)


def edit_tensors(folder, change):
    """Leaves one file. `change` edits a dictionary of all the tensors in place."""
    tensors = {name: tensor.whole() for name, tensor in open_tensors(folder).items()}
    for path in folder.glob("model*.safetensors*"):
        path.unlink()
    change(tensors)
    save_file({name: np.array(x, order="C") for name, x in tensors.items()}, folder / "model.safetensors")


def assert_recorded(found, case, kind):
    """To transformers' answer on the weights that the format's own reader gives."""
    with np.load(ANSWERS) as recorded:
        np.testing.assert_allclose(found, recorded[f"{case}.{kind}"], rtol=0, atol=1e-4)
