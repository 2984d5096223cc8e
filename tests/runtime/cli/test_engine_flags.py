"""The engine options that the binary settles in its own way."""

import json
import shutil

import pytest
from absl import flags

from pagejax.models import register_model
from pagejax.models.decoder import Decoder
from pagejax.runtime.cli import engine_flags
from pagejax.runtime.cli.arguments import parse


@pytest.fixture
def fuses(monkeypatch):
    """The `fuse_weights` that the engine would get for these arguments on this platform."""
    monkeypatch.setattr(engine_flags, "_set_up_jax", lambda options: None)
    for name in ("engine.Engine", "cluster.lead_or_follow"):
        monkeypatch.setattr(f"pagejax.runtime.engine.{name}", lambda options: options)

    def fuses(platform, *arguments):
        flag_values = flags.FlagValues()
        engine_flags.define_engine_flags(flag_values)
        options = engine_flags.engine_options(flag_values, parse(list(map(str, arguments)), flag_values))
        monkeypatch.setattr("jax.default_backend", lambda: platform)
        return engine_flags.start_engine(options).fuse_weights

    return fuses


@pytest.mark.parametrize(
    ("platform", "arguments", "expected"),
    [
        ("gpu", [], True),
        ("gpu", ["--load_format=dummy"], True),
        ("gpu", ["--dp=2", "--coordinator_address=127.0.0.1:1", "--num_processes=2", "--process_id=1"], True),
        ("gpu", ["--no-fuse-weights"], False),
        ("cpu", [], None),
        ("tpu", [], None),
        ("cpu", ["--fuse_weights"], True),
    ],
)
def test_a_family_is_fused_on_a_gpu_unless_the_user_says_otherwise(
    fuses, folder, platform, arguments, expected
):
    assert fuses(platform, folder, *arguments) is expected


def test_a_model_of_ones_own_is_not_fused_even_under_a_familys_name(fuses, folder, dense, monkeypatch):
    class Own(Decoder):
        pass

    monkeypatch.setattr("pagejax.models.registry._registered", {})
    register_model("LlamaForCausalLM", lambda config, rngs: Own(dense.config))
    assert fuses("gpu", folder) is None


def test_the_look_at_the_model_repeats_no_warning(fuses, folder, tmp_path, caplog):
    config = shutil.copytree(folder, tmp_path / "copy") / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"architectures": ["FSDPLlamaForCausalLM"]})
    )
    assert fuses("gpu", folder, f"--hf_config_path={config.parent}") and not caplog.text
