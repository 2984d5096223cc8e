"""Hub ids, against a hub and against a mirror that can only serve files by name."""

import huggingface_hub
import pytest
from huggingface_hub import constants

from pagejax.models import load_model, open_model, save_checkpoint
from tests.models.loading.mock_hub import MODEL
from tests.models.loading.test_loading import split_into_two_files
from tests.support.tiny import write_json, write_tiny_checkpoint

TEMPLATE = "chat_template.jinja"


@pytest.fixture
def folder(tmp_path):
    folder = write_tiny_checkpoint(tmp_path / "model")
    (folder / TEMPLATE).write_text("{{ messages[0].content }}")
    return folder


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("is_mirror", [True, False])
@pytest.mark.parametrize("sharded", [True, False])
def test_an_empty_cache_is_filled_and_then_needs_no_request(hub, folder, is_mirror, sharded, caplog):
    (folder / "tekken.json").write_text("{}")
    if sharded:
        split_into_two_files(folder)
    if not is_mirror:
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    hub.is_mirror = is_mirror
    hub.publish(folder)
    (folder / "consolidated.safetensors").unlink(missing_ok=True)
    assert files(open_model(MODEL).folder) == files(folder)
    hub.requests.clear()
    open_model(MODEL)
    assert (hub.requests, [r for r in caplog.records if r.name.startswith("pagejax")]) == ([], [])


def test_all_files_come_from_one_revision(hub, folder, tmp_path):
    hub.publish(folder)
    newer = write_tiny_checkpoint(tmp_path / "newer", "qwen2")
    hub.after_download = lambda name: hub.publish(newer)
    assert files(open_model(MODEL).folder) == files(folder)


@pytest.mark.parametrize("serves_commits", [True, False])
def test_a_revision_goes_to_the_download_dir(hub, folder, tmp_path, serves_commits):
    hub.serves_commits, hub.tags["v1"] = serves_commits, hub.publish(folder)
    hub.publish(write_tiny_checkpoint(tmp_path / "newer", "qwen2"))
    found = open_model(MODEL, revision="v1", download_dir=str(tmp_path / "mine")).folder
    assert found.is_relative_to(tmp_path / "mine")
    assert files(found) == files(folder)
    with pytest.raises(ValueError, match="at the revision 'v2'"):
        open_model(MODEL, revision="v2")
    with pytest.raises(ValueError, match="is a folder"):
        open_model(folder, revision="v1")


def test_a_mirror_that_knows_only_the_branch(hub, folder):
    hub.serves_commits = False
    (split_into_two_files(folder) / "consolidated.safetensors").unlink()
    hub.publish(folder)
    assert files(open_model(MODEL).folder) == files(folder)


def test_a_revision_that_is_gone_is_not_completed_from_another(hub, folder, tmp_path):
    hub.serves_commits = False
    hub.publish(folder)
    open_model(MODEL, weights=False)
    newer = write_tiny_checkpoint(tmp_path / "newer", seed=1)
    hub.publish(newer)
    with pytest.raises(ValueError, match="no longer serves that revision"):
        open_model(MODEL)
    huggingface_hub.hf_hub_download(MODEL, "config.json")
    assert files(open_model(MODEL).folder) == files(newer)


def test_a_mirror_without_the_model_leaves_its_cache_usable(hub, folder, caplog):
    hub.publish(folder)
    hub.statuses[TEMPLATE] = 403
    open_model(MODEL)
    hub.statuses = dict.fromkeys(hub.revisions[hub.main], 404)
    caplog.clear()
    open_model(MODEL)
    assert f"not cached: {TEMPLATE}." in caplog.text
    hub.statuses.clear()
    assert files(open_model(MODEL).folder) == files(folder)


def test_a_repository_of_only_weights_or_only_a_tokenizer(hub, folder, tmp_path):
    (folder / "config.json").rename(tmp_path / "config.json")
    hub.publish(folder)
    source = open_model(MODEL, config=tmp_path)
    save_checkpoint(source, load_model(source).params, tmp_path / "saved", tokenizer=MODEL)
    assert (tmp_path / "saved" / TEMPLATE).read_bytes() == (folder / TEMPLATE).read_bytes()


def test_a_single_file_wins_over_a_stale_index(hub, folder):
    write_json(folder / "model.safetensors.index.json", {"weight_map": {"x": "gone.safetensors"}})
    hub.publish(folder)
    assert (open_model(MODEL).folder / "model.safetensors").exists()


@pytest.mark.parametrize("arguments", [{"weights": False}, {"load_format": "dummy"}])
def test_unneeded_weights_are_not_fetched(hub, folder, arguments):
    hub.publish(folder)
    open_model(MODEL, **arguments)
    assert not [path for path in hub.requests if "safetensors" in path]


@pytest.mark.parametrize("name", [TEMPLATE, "generation_config.json", "model-1.safetensors"])
def test_a_partial_download_is_named_offline_and_completed_online(hub, folder, name, monkeypatch):
    hub.is_mirror = False
    hub.publish(split_into_two_files(folder))
    huggingface_hub.HfApi().snapshot_download(MODEL, ignore_patterns=name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ValueError, match=f"partly cached.*{name}"):
        open_model(MODEL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert (open_model(MODEL).folder / name).read_bytes() == (folder / name).read_bytes()


def test_a_cache_that_was_filled_file_by_file(hub, folder, monkeypatch, caplog):
    hub.publish(folder)
    for path in set(folder.iterdir()) - {folder / TEMPLATE}:
        huggingface_hub.hf_hub_download(MODEL, path.name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    open_model(MODEL)
    assert TEMPLATE in caplog.text  # nothing says whether the model has one
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert files(open_model(MODEL).folder) == files(folder)


def test_a_cache_without_the_spare_vocabularies_is_complete(hub, folder):
    (folder / "tokenizer.model").write_text("spare")
    hub.is_mirror = False
    hub.publish(folder)
    huggingface_hub.HfApi().snapshot_download(MODEL, ignore_patterns="*.model")
    hub.requests.clear()
    open_model(MODEL)
    assert hub.requests == []


def test_a_file_of_which_nothing_is_known_is_named_and_asked_for_again(hub, folder, caplog):
    hub.publish(folder)
    hub.statuses[TEMPLATE] = 403
    open_model(MODEL)
    assert f"not cached: {TEMPLATE}." in caplog.text
    hub.statuses.clear()
    assert files(open_model(MODEL).folder) == files(folder)


def test_what_the_hub_lacks_is_named(hub, folder):
    (folder / "model.safetensors").unlink()
    hub.publish(folder)
    with pytest.raises(ValueError, match=r"model\.safetensors is missing"):
        open_model(MODEL)
    with pytest.raises(ValueError, match=r"'owner/absent' is no local folder.*404"):
        open_model("owner/absent")
