"""Orbax folders: our own, and a trainer's."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

from pagejax.models import load_model, open_model, save_checkpoint
from tests.models.reference import FIXTURES, VERSION_1_CONFIG
from tests.models.running import make_mesh
from tests.support.tiny import write_json, write_tiny_checkpoint


def assert_same(params, expected):
    jax.tree.map(np.testing.assert_array_equal, params, expected)


@pytest.fixture
def folder(tmp_path):
    return write_tiny_checkpoint(tmp_path / "source", num_hidden_layers=1)


@pytest.fixture
def saved(folder, tmp_path):
    save_checkpoint(open_model(folder), load_model(folder).params, tmp_path / "saved")
    return tmp_path / "saved"


def test_round_trip_to_another_mesh_and_dtype(tmp_path):
    source = open_model(write_tiny_checkpoint(tmp_path / "source", "qwen3_moe", num_hidden_layers=1))
    params = source.bind(make_mesh(1, 2), jnp.bfloat16).load_params()
    save_checkpoint(source, params, tmp_path / "new" / "saved")
    tokenizer = (source.folder / "tokenizer.json").read_bytes()
    shutil.rmtree(source.folder)

    restored = open_model(tmp_path / "new" / "saved")
    assert (restored.dtype, restored.eos_token_ids) == (jnp.bfloat16, source.eos_token_ids)
    assert (restored.folder / "tokenizer.json").read_bytes() == tokenizer
    model = restored.bind(make_mesh(2, 4), jnp.float32, expert_parallel=True)
    loaded = model.load_params()
    assert_same(loaded, jax.tree.map(lambda x: np.asarray(x, np.float32), params))
    for x, wanted in zip(jax.tree.leaves(loaded), jax.tree.leaves(model.abstract_params), strict=True):
        assert (x.sharding, x.dtype) == (wanted.sharding, wanted.dtype)


def test_version_1_loads_for_good(tmp_path):
    """Never regenerate this fixture: it stands for the folders that users already have."""
    expected = load_model(write_tiny_checkpoint(tmp_path, "qwen3_moe", **VERSION_1_CONFIG)).params
    assert_same(load_model(FIXTURES / "checkpoint_v1").params, expected)


def test_overwrites_only_a_checkpoint_and_only_when_told(folder, saved):
    source, zeros = open_model(saved), jax.tree.map(np.zeros_like, load_model(folder).params)
    with pytest.raises(ValueError, match="already holds a checkpoint"):
        save_checkpoint(source, zeros, saved)
    with pytest.raises(ValueError, match="is no pagejax checkpoint"):
        save_checkpoint(source, zeros, folder, overwrite=True)
    save_checkpoint(source, zeros, saved, overwrite=True)  # over the very folder that it came from
    assert_same(load_model(saved).params, zeros)
    assert (saved / "tokenizer.json").exists()
    assert sorted(path.name for path in saved.parent.iterdir()) == ["saved", "source"]


def test_a_save_that_fails_keeps_the_old_checkpoint(folder, saved):
    source, params = open_model(folder), load_model(folder).params
    with pytest.raises(ValueError, match="lacks"):
        save_checkpoint(source, {"norm": params["norm"]}, saved, overwrite=True)
    (folder / "merges.txt").mkdir()  # cannot be copied, which shows only after the weights are written
    with pytest.raises(ValueError, match="Cannot write"):
        save_checkpoint(source, jax.tree.map(np.zeros_like, params), saved, overwrite=True)
    assert_same(load_model(saved).params, params)
    assert sorted(path.name for path in saved.parent.iterdir()) == ["saved", "source"]


def test_damaged_and_newer_checkpoints(saved):
    largest = max((path for path in (saved / "params").rglob("d/*")), key=lambda p: p.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])
    with pytest.raises(ValueError, match=f"incomplete or damaged.*{largest.name}"):
        open_model(saved)
    shutil.rmtree(saved / "params")
    with pytest.raises(ValueError, match="incomplete or damaged"):
        open_model(saved)
    write_json(saved / "pagejax.json", {"format_version": 3})
    with pytest.raises(ValueError, match=r"format version 3.*up to 2.*Upgrade"):
        open_model(saved)


def test_changed_bytes_in_any_file_of_the_weights_are_found(saved):
    paths = [path for path in (saved / "params").rglob("*") if path.is_file() and path.stat().st_size]
    for path in paths:
        original = path.read_bytes()
        middle = len(original) // 2
        path.write_bytes(original[:middle] + bytes([original[middle] ^ 1]) + original[middle + 1 :])
        with pytest.raises(ValueError, match=f"{path.name} does not match its checksum"):
            open_model(saved)
        path.write_bytes(original)
    assert paths and json.loads((saved / "pagejax.json").read_text())["format_version"] == 1


def test_any_file_that_a_copy_lost_is_named(saved):
    paths = [path for path in saved.rglob("*") if path.is_file() and path.name != "pagejax.json"]
    for path in paths:
        original = path.read_bytes()
        path.unlink()
        with pytest.raises(ValueError, match=rf"{path.name} is missing|no {path.name}"):
            open_model(saved)
        path.write_bytes(original)
    assert saved / "generation_config.json" in paths


def test_a_folder_with_two_kinds_of_weights(folder, saved):
    shutil.copytree(saved / "params", folder / "tuned")
    with pytest.raises(ValueError, match=r"two sets of weights: model\.safetensors"):
        open_model(folder)


@pytest.mark.parametrize("dtype", [np.int8, jnp.float8_e4m3fn])
def test_values_without_scales_are_neither_saved_nor_cast(dtype, folder, tmp_path):
    params = load_model(folder).params
    params["lm_head"]["weight"] = np.asarray(params["lm_head"]["weight"]).astype(dtype)
    message = rf"lm_head\.weight is {np.dtype(dtype)}"
    with pytest.raises(ValueError, match=message):
        save_checkpoint(open_model(folder), params, tmp_path / "saved")
    ocp.PyTreeCheckpointer().save(tmp_path / "step", params)
    with pytest.raises(ValueError, match=message):
        load_model(open_model(tmp_path / "step", config=folder))


def test_side_files_are_copied_and_may_be_edited(folder, tmp_path, caplog):
    (folder / "tekken.json").write_text("{}")
    save_checkpoint(open_model(folder), load_model(folder).params, tmp_path / "saved")
    assert (tmp_path / "saved" / "tekken.json").read_text() == "{}"
    write_json(tmp_path / "saved" / "generation_config.json", {"eos_token_id": 5})
    assert open_model(tmp_path / "saved").eos_token_ids == (5,)
    assert "generation_config.json is not as it was saved" in caplog.text
    assert caplog.text.count("is not as it was saved") == 1


def trainer_saves(model):
    params, moments = model.params, jax.tree.map(np.zeros_like, model.params)
    state = {"ema": moments, "params": params, "opt_state": [{"mu": moments}], "step": 7}
    return {
        "bare": ocp.args.StandardSave(params),
        "train_state": ocp.args.StandardSave(state),
        "pair": ocp.args.StandardSave((params, optax.adam(0.1).init(params))),
        "items": ocp.args.Composite(
            average=ocp.args.StandardSave(moments),
            model=ocp.args.StandardSave(nnx.state(model)),
            notes=ocp.args.JsonSave({"step": 7}),
        ),
        "ambiguous": ocp.args.StandardSave({"actor": params, "critic": moments}),
        "other": ocp.args.StandardSave({"encoder": np.ones(3)}),
    }


def save_step(root, model, style):
    with ocp.CheckpointManager(root) as manager:
        manager.save(7, args=trainer_saves(model)[style])
    return root / "7"


@pytest.mark.parametrize("style", ["bare", "train_state", "pair", "items"])
def test_a_trainers_step_folder(style, folder, tmp_path):
    model = load_model(folder)
    source = open_model(save_step(tmp_path / "run", model, style), config=folder)
    assert source.folder == folder
    assert_same(source.bind(make_mesh(1, 2), jnp.float32).load_params(), model.params)


@pytest.mark.parametrize(("style", "message"), [("ambiguous", "actor and .*critic"), ("other", "lacks")])
def test_a_step_folder_without_one_clear_set_of_weights(style, message, folder, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_model(open_model(save_step(tmp_path / "run", load_model(folder), style), config=folder))


def test_a_step_folder_finds_the_config_beside_it(folder, tmp_path):
    step = save_step(tmp_path / "run", load_model(folder), "bare")
    with pytest.raises(ValueError, match=r"no config\.json.*hf_config_path"):
        open_model(step)
    with pytest.raises(ValueError, match=r"Choose one, such as .*run/7"):
        open_model(step.parent)
    shutil.copy(folder / "config.json", step.parent)
    assert open_model(step).folder == step.parent
