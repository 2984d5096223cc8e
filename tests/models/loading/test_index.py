"""Where a tensor is stored twice, the index decides. Where it cannot, the copies must agree."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from pagejax.models import load_model, open_model
from tests.support.tiny import write_json, write_tiny_checkpoint

NORM = "model.norm.weight"


@pytest.fixture
def write(tmp_path):
    """Writes the final norm, filled with a number, into each of some files. The rest go into the first."""
    single = write_tiny_checkpoint(tmp_path, num_hidden_layers=1) / "model.safetensors"
    rest = {name: x for name, x in load_file(single).items() if name != NORM}
    single.unlink()

    def write(norms, indexed):
        files = [f"{name}.safetensors" for name in norms]
        for file, value in zip(files, norms.values(), strict=True):
            norm = {} if value is None else {NORM: np.full(64, value, np.float32)}
            save_file({**rest, **norm} if file in (files[0], "model.safetensors") else norm, tmp_path / file)
        weight_map = dict.fromkeys(rest, files[0]) | {f"{file}.rotary_emb.inv_freq": file for file in files}
        weight_map.pop("model.safetensors.rotary_emb.inv_freq", None)
        weight_map |= {NORM: f"{indexed}.safetensors"} if indexed else {}
        write_json(tmp_path / "model.safetensors.index.json", {"weight_map": weight_map})
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("norms", "indexed"),
    [
        ({"a": 2, "b": 7}, "a"),
        ({"a": 7, "b": 2}, "b"),
        ({"model": 7, "b": 2}, "b"),
        ({"a": None, "b": 2}, None),
        ({"a": 2, "b": 2}, None),
        ({"a": 2, "model": 2}, "a"),
        ({"model": 2}, "deleted"),
    ],
)
def test_the_right_copy_is_served(norms, indexed, write):
    np.testing.assert_array_equal(load_model(write(norms, indexed)).params["norm"]["weight"], 2)


@pytest.mark.parametrize(
    ("norms", "indexed", "message"),
    [
        ({"a": None, "b": 7}, "a", r"puts model\.norm\.weight in a\.safetensors, but it is in b"),
        ({"a": 2, "b": 7}, None, r"different values for model\.norm\.weight"),
        ({"a": 2, "model": 7}, "a", "two different sets of weights"),
    ],
)
def test_ambiguous_copies_are_refused(norms, indexed, message, write):
    with pytest.raises(ValueError, match=message):
        open_model(write(norms, indexed))


@pytest.mark.parametrize("index", [{}, {"weight_map": {}}, {"weight_map": [1]}, {"weight_map": {NORM: 1}}])
def test_a_malformed_index(index, write):
    folder = write({"a": 2}, "a")
    write_json(folder / "model.safetensors.index.json", index)
    with pytest.raises(ValueError, match="has no weight_map"):
        open_model(folder)


@pytest.mark.parametrize("name", ["../a.safetensors", "/a.safetensors", ""])
def test_an_index_names_only_files_of_its_folder(name, write):
    folder = write({"a": 2}, "a")
    write_json(folder / "model.safetensors.index.json", {"weight_map": {NORM: name}})
    with pytest.raises(ValueError, match="no file inside its folder"):
        open_model(folder)


def test_a_stale_copy_may_have_any_shape_and_dtype(write):
    folder = write({"a": 2, "b": 7}, "a")
    save_file({NORM: np.ones(3, np.int8)}, folder / "b.safetensors")
    np.testing.assert_array_equal(load_model(folder).params["norm"]["weight"], 2)
