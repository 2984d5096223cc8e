"""Any part of a packed weight can be read alone, and a large one is read in little memory."""

import tracemalloc

import jax
import numpy as np
import pytest
from jax.sharding import make_single_device_sharding
from safetensors.numpy import save_file

from pagejax.models import load_model
from pagejax.models.loading import stored_tensor
from pagejax.models.loading.quantized.config import find_format
from pagejax.models.loading.quantized.format import Layer
from pagejax.models.loading.safetensors_files import open_tensors
from pagejax.models.sharding import target_on
from tests.models.loading.quantized.cases import CASES
from tests.support.quantized import assert_same


@pytest.mark.parametrize("case", ["awq", "gptq_reordered_experts", "ct_w4a16", "ct_w4a16_asymmetric_experts"])
def test_pieces_may_begin_inside_a_word(packed_folder, case, monkeypatch):
    whole = load_model(packed_folder(case)).params
    monkeypatch.setattr(stored_tensor, "_PIECE", 37 * 16 * 2)
    assert_same(load_model(packed_folder(case)).params, whole)


@pytest.mark.parametrize("case", ["awq", "gptq_reordered"])
def test_unpacking_holds_one_copy_of_a_weight_and_a_few_pieces(tmp_path, case, monkeypatch):
    monkeypatch.setattr(stored_tensor, "_PIECE", 2**15)
    monkeypatch.setattr(stored_tensor, "_READERS", 2)
    size, rng = 4096, np.random.default_rng(0)
    tensors = {
        "a.qweight": np.zeros((size, size // 8) if case == "awq" else (size // 8, size), np.int32),
        "a.qzeros": np.zeros((size // 32, size // 8), np.int32),
        "a.scales": np.ones((size // 32, size), np.float16),
        "a.g_idx": rng.permutation(size).astype(np.int32) // 32,
    }
    save_file(tensors, tmp_path / "model.safetensors")
    format = find_format({"quantization_config": CASES[case][2]})
    (weight,) = format.decode(Layer("a", open_tensors(tmp_path)), format.scheme(["a"])).values()
    target = target_on(weight.form, make_single_device_sharding(jax.devices()[0]))
    tracemalloc.start()
    try:
        loaded = weight.load(target)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert loaded.values.nbytes < peak < 1.25 * sum(array.nbytes for array in jax.tree.leaves(loaded))
