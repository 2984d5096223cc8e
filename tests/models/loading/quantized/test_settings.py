"""The ways in which published checkpoints say how they are quantised, and those that are refused."""

import json

import jax.numpy as jnp
import numpy as np
import pytest

from pagejax.models import load_model, open_model
from pagejax.models.causal_lm import flatten
from pagejax.pallas_kernels.matmul.quantized.weight import QuantizedWeight
from tests.models.loading.mock_hub import MODEL
from tests.models.loading.quantized.cases import edit_config, edit_settings, edit_tensors, write_case
from tests.models.running import make_mesh
from tests.support.quantized import assert_same
from tests.support.tiny import tiny_config, write_json, write_tiny_checkpoint

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
_UNSET = {"actorder": None, "block_structure": None, "group_size": None, "observer": "minmax"}
E4M3 = {**_UNSET, "type": "float", "num_bits": 8, "symmetric": True, "strategy": "tensor", "dynamic": False}
INT8 = {**E4M3, "type": "int", "strategy": "channel"}
INT4 = {**INT8, "num_bits": 4, "strategy": "group", "group_size": 128}
BY_TOKEN = {"strategy": "token", "dynamic": True, "observer": None}


def compressed(layout, weights, inputs=None, targets=("Linear",), **more):
    group = {"targets": targets, "weights": weights, "input_activations": inputs, "output_activations": None}
    names = {"quant_method": "compressed-tensors", "format": layout, "quantization_status": "compressed"}
    return {
        **names,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
        "kv_cache_scheme": None,
        **more,
    }


def w4a16(**more):
    return compressed("pack-quantized", INT4, **more)


def forms(folder, family="llama", **fields):
    """Of one layer, 256 wide, by the last part of each name."""
    sizes = {"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 256, "head_dim": 32}
    write_json(folder / "config.json", tiny_config(family, **sizes | fields))
    weights = flatten(open_model(folder, "dummy").bind(make_mesh(), jnp.bfloat16).abstract_params)
    return {
        name.removesuffix(".weight").removeprefix("layers.0."): weight
        for name, weight in weights.items()
        if isinstance(weight, QuantizedWeight)
    }


def summary(weight):
    extras = [name for name in ("zero_points", "order", "input_scale") if getattr(weight, name) is not None]
    return weight.kind, weight.group_shape, weight.activations, weight.activation_group, *extras


_W4, _CHANNEL = ("int4", (1, 128), None, None), ("fp8", (1, 256), "fp8", None)
_STATIC = ("fp8", (256, 256), "fp8", None, "input_scale")
SPELLINGS = {
    "deepseek": (FP8, ("fp8", (128, 128), "fp8", 128)),
    "deepseek_ue8m0": (FP8 | {"scale_fmt": "ue8m0"}, ("fp8", (128, 128), "fp8", 128)),
    "sizes_with_a_point": (FP8 | {"weight_block_size": [128.0, 128.0]}, ("fp8", (128, 128), "fp8", 128)),
    "mistral": (
        {"quant_method": "fp8", "activation_scheme": "static", "dequantize": False, "weight_block_size": None}
        | {"modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"]},
        _STATIC,
    ),
    "autofp8": ({"quant_method": "fp8", "activation_scheme": "static", "kv_cache_scheme": "static"}, _STATIC),
    "autoawq": (AWQ | {"version": "GEMM", "modules_to_not_convert": None}, (*_W4, "zero_points")),
    "awq_by_transformers": (
        AWQ | {"backend": "autoawq", "do_fuse": False, "exllama_config": None, "format": "gemm"},
        (*_W4, "zero_points"),
    ),
    "autogptq": (GPTQ | {"desc_act": True, "model_file_base_name": "model"}, (*_W4, "order")),
    "gptq_static_groups": (GPTQ | {"desc_act": True, "static_groups": True}, _W4),
    "gptq_by_channel": (
        GPTQ | {"bits": 8, "group_size": -1, "desc_act": True},
        ("int8", (1, 256), None, None),
    ),
    "gptqmodel": (
        GPTQ | {"checkpoint_format": "gptq", "lm_head": False, "pack_dtype": "int32", "meta": {"mse": 0.0}},
        _W4,
    ),
    "optimum": (GPTQ | {"modules_in_block_to_quantize": None, "exllama_config": {"version": 1}}, _W4),
    "fp8_static": (compressed("naive-quantized", E4M3, E4M3, quantization_status="frozen"), _STATIC),
    "fp8_dynamic": (compressed("float-quantized", E4M3 | {"strategy": "channel"}, E4M3 | BY_TOKEN), _CHANNEL),
    "w8a8": (compressed("int-quantized", INT8, INT8 | BY_TOKEN), ("int8", (1, 256), "int8", None)),
    "w8a8_asymmetric_inputs": (
        compressed("int-quantized", INT8, INT8 | BY_TOKEN | {"symmetric": False}),
        ("int8", (1, 256), None, None),
    ),
    "w4a16": (w4a16(sparsity_config={}, transform_config={}, global_compression_ratio=1.9), _W4),
    "w4a16_sparse_in_name": (w4a16(sparsity_config={"format": "dense", "global_sparsity": 0.14}), _W4),
    "w4a16_static_order": (compressed("pack-quantized", INT4 | {"actorder": "weight"}), _W4),
    "w4a16_group_order": (compressed("pack-quantized", INT4 | {"actorder": "group"}), (*_W4, "order")),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_published_spellings(tmp_path, name):
    settings, expected = SPELLINGS[name]
    found = forms(tmp_path, quantization_config=settings)
    assert len(found) == 7 and summary(found["mlp.down_proj"]) == expected


def test_the_field_of_the_first_compressed_tensors(tmp_path):
    old = {"compression_config": {"quantization_config": w4a16(quant_method="sparseml")}}
    assert summary(forms(tmp_path, **old)["mlp.up_proj"]) == _W4


ATTENTION = {f"self_attn.{name}_proj" for name in "qkvo"}
MLP = {f"mlp.{name}_proj" for name in ("gate", "up", "down")}
EXPERTS = {f"mlp.experts.{name}_proj" for name in ("gate", "up", "down")}


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("llama", w4a16(ignore=[]), {*ATTENTION, *MLP, "lm_head"}),
        ("llama", w4a16(ignore=["lm_head", "re:.*self_attn", "mlp"]), MLP),
        ("llama", w4a16(targets=["re:.*_proj$"], ignore=["re:.*mlp.gate$"]), ATTENTION | MLP),
        (
            "llama",
            w4a16(targets=["Embedding", "model.layers.0.mlp.up_proj"]),
            {"embed_tokens", "mlp.up_proj"},
        ),
        ("llama", FP8 | {"modules_to_not_convert": ["model.language_model.layers.0.mlp"]}, ATTENTION),
        ("llama", FP8 | {"ignored_layers": ["model.layers.*.self_attn", "gate"]}, MLP),
        ("llama", GPTQ | {"dynamic": {"-:.*attn.*": {}}, "lm_head": True}, {*MLP, "lm_head"}),
        ("llama", GPTQ | {"modules_in_block_to_quantize": [["mlp.up_proj"]]}, {"mlp.up_proj"}),
        ("mixtral", w4a16(targets=[r"re:.*block_sparse_moe\.experts\.\d+\.w[123]"]), EXPERTS),
        ("qwen3_moe", w4a16(ignore=["lm_head", r"re:.*mlp\.(gate|up|down)_proj"]), ATTENTION | EXPERTS),
    ],
)
def test_dummy_weights_leave_out_what_the_config_does(tmp_path, family, settings, expected):
    assert forms(tmp_path, family, quantization_config=settings).keys() == expected


_FP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(
            ({"quant_method": method}, f"quantised by {method}, which")
            for method in ("bitsandbytes", "fbgemm_fp8", "modelopt", "auto-round", "exl2", "quark", "torchao")
        ),
        ({"load_in_4bit": True}, "quantised by bitsandbytes"),
        ({"bits": 4}, "quant_method is missing"),
        ("awq", 'quantization_config is "awq"'),
        (FP8 | {"fmt": "e5m2"}, 'fmt is "e5m2"'),
        (FP8 | {"expert_dtype": "fp4"}, 'expert_dtype is "fp4"'),
        (FP8 | {"weight_block_size": [128, 0]}, "weight_block_size"),
        (FP8 | {"weight_block_size": [128, 1.5]}, "weight_block_size"),
        (FP8 | {"modules_to_not_convert": "lm_head"}, "a list of names"),
        (AWQ | {"version": "gemv"}, 'version is "gemv"'),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ | {"group_size": 0}, "group_size is 0"),
        (GPTQ | {"bits": 3}, "bits is 3"),
        (GPTQ | {"checkpoint_format": "marlin"}, '"marlin"'),
        (GPTQ | {"is_marlin_format": True}, "Marlin"),
        (GPTQ | {"dynamic": {"+:.*down": {"bits": 2}}}, r"dynamic.*down, bits is 2"),
        (GPTQ | {"sym": "yes"}, "sym"),
        (compressed("nvfp4-pack-quantized", _FP4, _FP4), "nvfp4-pack-quantized"),
        (compressed("marlin-24", INT4), "marlin-24"),
        (compressed("int-quantized", INT4), '"pack-quantized"'),
        (compressed("pack-quantized", INT4, E4M3 | BY_TOKEN), "W4A8"),
        (compressed("pack-quantized", INT4 | {"num_bits": 3}), "group_0.weights, num_bits is 3"),
        (w4a16(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (w4a16(transform_config={"config_groups": {"R1": {"type": "hadamard"}}}), "SpinQuant"),
        (w4a16(ignore=["re:("]), "no regular expression"),
    ],
)
def test_other_schemes_are_refused_by_name_before_any_weight_is_needed(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        forms(tmp_path, quantization_config=settings)


def test_mlx_is_named(tmp_path):
    settings = {"group_size": 64, "bits": 4}
    for fields in ({}, {"quantization_config": settings}):
        with pytest.raises(ValueError, match="quantised by MLX"):
            forms(tmp_path, quantization=settings, **fields)


def test_modelopt_is_refused_before_its_weights_are_fetched(hub, tmp_path):
    folder = write_tiny_checkpoint(tmp_path / "model")
    write_json(folder / "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}})
    hub.publish(folder)
    for model in (folder, MODEL):
        with pytest.raises(ValueError, match=r"quantised by modelopt \(NVFP4\)"):
            open_model(model)
    assert not any("safetensors" in request for request in hub.requests)


@pytest.mark.parametrize(
    ("case", "file", "settings", "weights"),
    [
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}, "model"),
        ("gptq_reordered", "quantize_config.json", {"model_file_base_name": None}, "gptq_model-4bit-32g"),
        ("gptq_reordered", "quantize_config.json", {"model_file_base_name": "act-order"}, "act-order"),
    ],
)
def test_settings_in_a_file_of_their_own(hub, packed_folder, tmp_path, case, file, settings, weights):
    edit_tensors(folder := write_case(tmp_path / "model", case), lambda tensors: None)
    (folder / "model.safetensors").rename(folder / f"{weights}.safetensors")
    edit_config(folder, quantization_config=None)
    write_json(folder / file, settings if case == "awq" else {"bits": 4, "group_size": 32, **settings})
    hub.publish(folder)
    assert_same(load_model(MODEL).params, load_model(packed_folder(case)).params)
    hub.requests.clear()
    assert (open_model(MODEL).quantization, hub.requests) == (case.partition("_")[0], [])


def test_the_version_of_the_zero_points_may_be_only_in_quantize_config(packed_folder, tmp_path):
    folder = write_case(tmp_path, "gptq_v2_channel")
    write_json(folder / "quantize_config.json", {"checkpoint_format": "gptq_v2"})
    edit_settings(folder, checkpoint_format=None)
    assert_same(load_model(folder).params, load_model(packed_folder("gptq_v2_channel")).params)


def test_floats_beside_a_quantisers_leftovers(case_folder, tmp_path, caplog):
    write_json(write_tiny_checkpoint(tmp_path) / "quantize_config.json", {"per_channel": True})
    assert open_model(tmp_path).quantization is None
    edit_config(tmp_path, quantization_config=FP8)
    assert_same(load_model(tmp_path).params, load_model(case_folder("llama")).params)
    assert "holds only floats" in caplog.text


def test_the_files_say_which_layers_are_packed(packed_folder, tmp_path):
    folder = write_case(tmp_path, "ct_fp8_channel")
    groups = json.loads((folder / "config.json").read_text())["quantization_config"]["config_groups"]
    edit_settings(folder, ignore=["re:.*"], config_groups={"a": groups["group_0"] | {"targets": ["Other"]}})
    assert_same(load_model(folder).params, load_model(packed_folder("ct_fp8_channel")).params)


def test_scales_of_a_kv_cache_are_passed_over_with_a_note(packed_folder, tmp_path, caplog):
    caplog.set_level("INFO", "pagejax")
    scales = {f"model.layers.0.self_attn.{name}_scale": np.float32([0.02]) for name in "kv"}
    edit_tensors(folder := write_case(tmp_path, "ct_fp8_channel"), lambda tensors: tensors.update(scales))
    edit_settings(folder, kv_cache_scheme=E4M3)
    assert_same(load_model(folder).params, load_model(packed_folder("ct_fp8_channel")).params)
    assert "k_scale" in caplog.text and "kv_cache_dtype='fp8'" in caplog.text


@pytest.mark.parametrize(("ignored", "left"), [("linear_attn", {0}), ("self_attn", {1})])
def test_a_hybrids_two_kinds_of_layer_are_told_apart_without_files(tmp_path, ignored, left):
    settings = w4a16(ignore=[f"re:.*{ignored}.*"])
    found = forms(tmp_path, "qwen3_5_text", num_hidden_layers=2, quantization_config=settings)
    names = ("self_attn.v_proj", "layers.1.self_attn.v_proj")
    assert {layer for layer, name in enumerate(names) if name not in found} == left
