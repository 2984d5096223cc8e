import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from pagejax.models import add_lora, load_lora, load_model, save_lora
from pagejax.models.lora.adapters import layers_of
from pagejax.models.lora.peft_files import CONFIG_FILE, WEIGHTS_FILE
from tests.models.lora.cases import CASES, PEFT, our_adapter
from tests.models.reference import KEPT_LOGITS, TOKEN_IDS
from tests.support.tiny import write_json

Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def answers():
    with np.load(PEFT / "answers.npz") as recorded:
        return dict(recorded)


@pytest.fixture(scope="module")
def llama(case_folder):
    return load_model(case_folder("llama"))


@pytest.fixture
def saved(llama, tmp_path):
    save_lora(our_adapter(llama), tmp_path / "adapter")
    return tmp_path / "adapter"


def changes(model):
    """What the adapter adds to each weight."""
    layers = layers_of(model).items()
    return {name: np.asarray(each.a) @ np.asarray(each.b) * each.scale for name, each in layers}


def assert_same_changes(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-6)


def assert_logits(model, expected):
    logits = np.asarray(model(TOKEN_IDS[None, :8]))[0, :, KEPT_LOGITS]
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "case", [case if case == "llama" else pytest.param(case, marks=pytest.mark.slow) for case in CASES]
)
def test_an_adapter_that_peft_wrote_gives_pefts_logits(case, case_folder, answers):
    assert_logits(load_lora(load_model(case_folder(case)), PEFT / case), answers[f"{case}.theirs"])


@pytest.mark.slow
@pytest.mark.parametrize("case", ["llama", "phi3"])
def test_peft_gave_our_logits_for_an_adapter_that_we_wrote(case, case_folder, answers):
    assert_logits(our_adapter(load_model(case_folder(case))), answers[f"{case}.ours"])


@pytest.mark.parametrize(
    "case", [case if case == "gpt2" else pytest.param(case, marks=pytest.mark.slow) for case in CASES]
)
def test_a_saved_adapter_has_pefts_names_and_comes_back_with_its_ranks(case, case_folder, answers, tmp_path):
    model = our_adapter(base := load_model(case_folder(case)))
    save_lora(model, tmp_path / "ours")
    assert sorted(load_file(tmp_path / "ours" / WEIGHTS_FILE)) == answers[f"{case}.names"].tolist()
    again = load_lora(base, tmp_path / "ours")
    assert_same_changes(changes(again), changes(model))
    assert all(each.rank == layers_of(model)[name].rank for name, each in layers_of(again).items())

    save_lora(theirs := load_lora(base, PEFT / case), tmp_path / "theirs")
    assert_same_changes(changes(load_lora(base, tmp_path / "theirs")), changes(theirs))
    assert json.loads((tmp_path / "theirs" / CONFIG_FILE).read_text())["r"] == CASES[case].get("r", 1)


def test_a_raw_state_dict_and_a_vision_towers_modules_change_nothing(case_folder, tmp_path):
    model = our_adapter(load_model(case_folder("gemma3_text")))
    save_lora(model, folder := tmp_path / "adapter")
    tensors = {
        name.replace("model.layers", "language_model.model.layers").replace(".weight", ".default.weight"): x
        for name, x in load_file(folder / WEIGHTS_FILE).items()
    }
    tower = "base_model.model.model.vision_tower.encoder.layers.0.self_attn.q_proj.lora_A.weight"
    save_file(tensors | {tower: np.ones((2, 5), np.float32)}, folder / WEIGHTS_FILE)
    assert_same_changes(changes(load_lora(model, folder)), changes(model))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora is true, but pagejax does not support DoRA"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"bias": "all"}, "trained biases"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "routed experts"),
        ({"alora_invocation_tokens": [1]}, "activated LoRA"),
        ({"init_lora_weights": "pissa_niter_4"}, "changes the base model's weights"),
        ({"arrow_config": {"top_k": 3}}, "arrow_config .* that variant"),
        ({"use_rslora": "false"}, "true or false"),
        ({"r": 16}, "different saves"),
        ({"lora_alpha": "16"}, "lora_alpha .* not '16'"),
        ({"rank_pattern": {"(": 2}}, "no regular expression"),
    ],
)
def test_settings_that_we_cannot_follow_are_named(llama, saved, settings, message):
    write_json(saved / CONFIG_FILE, json.loads((saved / CONFIG_FILE).read_text()) | settings)
    with pytest.raises(ValueError, match=message):
        load_lora(llama, saved)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({f"{Q_PROJ}.lora_magnitude_vector": (128,)}, "DoRA"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": (2, 512)}, "not on embeddings"),
        ({"lm_head.lora_A.weight": (2, 64), "lm_head.lora_B.weight": (512, 2)}, "changes lm_head"),
        ({"lm_head.lora_A.weight": (2, 64)}, "only one of"),
        ({f"{Q_PROJ}.lora_A.weight": (2, 96)}, "64 inputs and 128 outputs"),
    ],
)
def test_tensors_that_we_cannot_apply_are_named(llama, saved, shapes, message):
    more = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    save_file(load_file(saved / WEIGHTS_FILE) | more, saved / WEIGHTS_FILE)
    with pytest.raises(ValueError, match=message):
        load_lora(llama, saved)


def test_damaged_folders_are_named(llama, saved):
    tensors = load_file(weights := saved / WEIGHTS_FILE)
    tensors[f"{Q_PROJ}.lora_B.weight"][0, 0] = np.nan
    for damage, message in [
        (lambda: save_file(tensors, weights), "NaN"),
        (lambda: save_file({}, weights), "holds no lora_A"),
        (lambda: weights.write_bytes(b"version https://git-lfs"), "truncated or damaged"),
        (lambda: weights.rename(saved / "adapter_model.bin"), "Only safetensors"),
        (lambda: (saved / CONFIG_FILE).unlink(), "has no adapter_config.json"),
        (lambda: shutil.rmtree(saved), "There is no folder"),
    ]:
        damage()
        with pytest.raises(ValueError, match=message):
            load_lora(llama, saved)


def test_saving_deletes_nothing_but_an_adapter_that_it_may_overwrite(llama, saved):
    with pytest.raises(ValueError, match="already holds an adapter"):
        save_lora(add_lora(llama), saved)
    save_lora(add_lora(llama, 5), saved, overwrite=True, base_model="owner/name")
    settings = json.loads((saved / CONFIG_FILE).read_text())
    assert (settings["r"], settings["base_model_name_or_path"]) == (5, "owner/name")
    (saved / "optimizer.pt").touch()
    with pytest.raises(ValueError, match="which saving would delete"):
        save_lora(add_lora(llama), saved, overwrite=True)
