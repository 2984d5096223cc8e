"""Packed tensors that are damaged, or that contradict their config, are refused by name."""

import numpy as np
import pytest

from pagejax.models import load_model
from tests.models.loading.quantized.cases import edit_settings, edit_tensors, write_case

DOWN, EXPERT = "model.layers.0.mlp.down_proj", "model.layers.0.mlp.experts.2.up_proj"


def without(*names):
    return lambda tensors: [tensors.pop(name) for name in names]


def changed(name, change):
    return lambda tensors: tensors.update({name: change(tensors[name])})


def with_one_float_expert(tensors):
    tensors[f"{EXPERT}.weight"] = tensors[f"{EXPERT}.weight"].astype(np.float32)
    del tensors[f"{EXPERT}.weight_scale_inv"]


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        ("awq", without(f"{DOWN}.scales"), r"down_proj\.scales is missing"),
        ("awq", without(f"{DOWN}.qweight"), r"down_proj\.qweight is missing"),
        ("awq", changed(f"{DOWN}.qweight", lambda x: x.view(np.uint8)), "is U8 instead of I32"),
        ("awq", changed(f"{DOWN}.qweight", np.ravel), "instead of 2 axes"),
        (
            "awq",
            changed(f"{DOWN}.scales", lambda x: x * np.inf),
            r"down_proj\.scales holds a scale that is NaN",
        ),
        ("gptq_reordered", without(f"{DOWN}.g_idx"), "g_idx is missing"),
        ("gptq_reordered", changed(f"{DOWN}.g_idx", np.zeros_like), "does not put 32 columns in each group"),
        ("gptq_reordered", changed(f"{DOWN}.bias", np.ones_like), r"no place for .*down_proj\.bias"),
        ("ct_fp8_channel", without(f"{DOWN}.weight_scale"), "F8_E4M3, but it has none of the scales"),
        ("ct_fp8_tensor", changed(f"{DOWN}.input_scale", np.zeros_like), "was not calibrated"),
        ("fp8_block_experts", with_one_float_expert, "not quantised alike"),
        (
            "fp8_block_experts",
            without(f"{EXPERT}.weight", f"{EXPERT}.weight_scale_inv"),
            r"experts\.2\.up_proj",
        ),
    ],
)
def test_damaged_tensors(tmp_path, case, change, message):
    edit_tensors(write_case(tmp_path, case), change)
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("case", "settings", "message"),
    [
        ("awq", {"group_size": 128}, r"scales has the shape \(\d+, \d+\) instead of"),
        ("awq", {"quant_method": "gptq", "version": None}, "has the shape"),
        ("awq", {"quant_method": "fp8"}, "I32, but it has none of the scales that fp8"),
        ("gptq_reordered", {"bits": 8}, "has the shape"),
        ("gptq_reordered", {"sym": True}, "is not symmetric"),
        ("gptq_reordered_experts", {"checkpoint_format": "gptq_v2"}, "not symmetric in the format 'gptq_v2'"),
        ("gptq_reordered", {"dynamic": {"-:.*down": {}}}, "down_proj is quantised, but .* no scheme"),
        ("fp8_block_experts", {"weight_block_size": [128, 128]}, "weight_scale_inv has the shape"),
        ("fp8_block_experts", {"activation_scheme": "static"}, "input_scale is missing"),
    ],
)
def test_settings_of_another_checkpoint(tmp_path, case, settings, message):
    edit_settings(write_case(tmp_path, case), **settings)
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path)
