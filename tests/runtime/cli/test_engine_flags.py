"""The engine options that the binary settles in its own way."""

import pytest
from absl import flags

from pagejax.models import register_model
from pagejax.models.decoder import Decoder
from pagejax.runtime.cli import engine_flags
from pagejax.runtime.cli.arguments import parse
from pagejax.runtime.device.setup.blueprint import draw_up, should_fuse
from pagejax.runtime.values.options import EngineOptions


def binary_options(*arguments):
    flag_values = flags.FlagValues()
    engine_flags.define_engine_flags(flag_values)
    return engine_flags.engine_options(flag_values, parse(list(map(str, arguments)), flag_values))


def fuses(platform, options):
    return should_fuse(options, platform, draw_up(options).model)


@pytest.mark.parametrize(
    ("platform", "arguments", "expected"),
    [
        ("gpu", [], True),
        ("gpu", ["--load_format=dummy"], True),
        ("gpu", ["--dp=2"], True),
        ("gpu", ["--no-fuse-weights"], False),
        ("cpu", [], False),
        ("tpu", [], False),
        ("cpu", ["--fuse_weights"], True),
        ("cpu", ["--quantization=int8"], True),
        ("cpu", ["--quantization=int8", "--no-fuse-weights"], False),
    ],
)
def test_a_family_is_fused_where_it_pays_unless_the_user_says_otherwise(
    folder, platform, arguments, expected
):
    assert fuses(platform, binary_options(folder, *arguments)) is expected


def test_a_program_that_may_share_the_weights_must_ask(folder):
    assert not fuses("gpu", EngineOptions(model=str(folder)))


def test_a_model_of_ones_own_is_not_fused_even_under_a_familys_name(folder, dense, monkeypatch):
    class Own(Decoder):
        pass

    monkeypatch.setattr("pagejax.models.registry._registered", {})
    register_model("LlamaForCausalLM", lambda config, rngs: Own(dense.config))
    assert not fuses("gpu", binary_options(folder, "--load_format=dummy"))
