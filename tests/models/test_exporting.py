"""The Hugging Face export. `make_fixtures.check_exports` has transformers itself load each of these."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from examples.custom_model import CONFIG, ParallelLM
from pagejax.models import add_lora, exporting, load_model, open_model, register_model, save_checkpoint
from tests.models.reference import CASES, HEADS, WRAPPERS, export, write_with_head, write_wrapped
from tests.models.running import make_mesh
from tests.support.quantized import dequantized
from tests.support.tiny import write_json


def assert_same_tensors(exported, published):
    found, wanted = (load_file(folder / "model.safetensors") for folder in (exported, published))
    # Gemma 4's files have K and V for the layers that read another's, and transformers ignores them.
    spare = [name for name in wanted.keys() - found.keys() if name.split(".")[-2][:2] in ("k_", "v_")]
    assert found.keys() == wanted.keys() - set(spare if "gemma4" in published.name else ())
    for name, tensor in found.items():
        np.testing.assert_array_equal(tensor, wanted[name], err_msg=name, strict=True)


@pytest.mark.parametrize("case", CASES)
def test_it_gives_back_the_files_that_transformers_answers_were_recorded_from(case, case_folder, tmp_path):
    assert_same_tensors(export(case_folder(case), tmp_path), case_folder(case))
    assert open_model(tmp_path)._module.config == open_model(case_folder(case))._module.config
    assert (tmp_path / "tokenizer.json").read_bytes() == (case_folder(case) / "tokenizer.json").read_bytes()


@pytest.mark.parametrize("case", WRAPPERS)
def test_a_model_with_a_vision_tower_becomes_its_text_model(case, case_folder, tmp_path):
    exported = export(write_wrapped(tmp_path / "in", case), tmp_path / "out")
    found, wanted = (json.loads((each / "config.json").read_text()) for each in (exported, case_folder(case)))
    assert found.pop("dtype") == wanted.pop("torch_dtype")
    assert found == wanted


@pytest.mark.parametrize("case", HEADS)
def test_other_heads(case, tmp_path):
    published = write_with_head(tmp_path / "in", case)
    models = load_model(export(published, tmp_path / "out")), load_model(published)
    assert models[0].config == models[1].config
    jax.tree.map(np.testing.assert_array_equal, *(model.params for model in models))


def test_sharded_bfloat16_weights_go_into_several_files(case_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "SHARD_BYTES", 100_000)
    source = open_model(case_folder("deepseek_v3"))
    params = source.bind(make_mesh(2, 2), jnp.bfloat16, expert_parallel=True).load_params()
    save_checkpoint(source, params, tmp_path, format="huggingface")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 3
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    saved = open_model(tmp_path)
    assert saved.dtype == jnp.bfloat16
    jax.tree.map(np.testing.assert_array_equal, load_model(saved, dtype=saved.dtype).params, params)


@pytest.mark.slow
def test_quantised_weights_become_floats(case_folder, tmp_path):
    wanted = dequantized(load_model(case_folder("mixtral"), quantization="int4").params)
    found = load_model(export(case_folder("mixtral"), tmp_path, quantization="int4")).params
    jax.tree.map(np.testing.assert_array_equal, found, wanted)


def test_only_an_export_is_overwritten(case_folder, tmp_path):
    source = open_model(case_folder("llama"))
    params = load_model(source).params
    with pytest.raises(ValueError, match="is no pagejax checkpoint"):
        save_checkpoint(source, params, source.folder, overwrite=True, format="huggingface")
    with pytest.raises(ValueError, match="already holds a checkpoint"):
        export(source.folder, export(case_folder("gpt2"), tmp_path))
    save_checkpoint(source, params, tmp_path, overwrite=True, format="huggingface")
    assert_same_tensors(tmp_path, source.folder)
    with pytest.raises(ValueError, match="format must be"):
        save_checkpoint(source, params, tmp_path, format="gguf")


def test_a_custom_model_is_refused(tmp_path):
    register_model("ParallelLM", ParallelLM)
    write_json(tmp_path / "config.json", CONFIG)
    source = open_model(tmp_path, weights=False)
    with pytest.raises(ValueError, match="transformers has no class"):
        save_checkpoint(source, source._module.params, tmp_path / "out", format="huggingface")


def test_an_adapter_is_refused(case_folder, tmp_path):
    source = open_model(case_folder("llama"))
    with pytest.raises(ValueError, match="merge_lora"):
        save_checkpoint(source, add_lora(load_model(source)).params, tmp_path, format="huggingface")
