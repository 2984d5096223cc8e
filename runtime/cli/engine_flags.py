"""The engine options as flags, and the process-wide JAX settings that only the binary may make."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from pagejax.runtime.cli import flag_kinds, signals
from pagejax.runtime.cli.arguments import quoted
from pagejax.runtime.values.options import TOKEN_COUNTS, EngineOptions
from pagejax.runtime.values.vllm_settings import ENGINE_ALREADY

if TYPE_CHECKING:
    from pagejax.runtime.engine.engine import Engine

_SHORT_NAMES = {
    "tp": "tensor_parallel_size",
    "dp": "data_parallel_size",
    "pp": "pipeline_parallel_size",
    "ep": "enable_expert_parallel",
    "q": "quantization",
    "sc": "speculative_config",
}


class _BinaryOptions(EngineOptions):
    may_share_weights = False


def define_engine_flags(flag_values: flags.FlagValues) -> None:
    for field in dataclasses.fields(EngineOptions):
        choices = f"<{'|'.join(field.metadata['choices'])}> " * bool(field.metadata["choices"])
        kind = str if field.name in TOKEN_COUNTS else field.metadata["kind"]
        flag_kinds.define(flag_values, field.name, kind, field.default, choices + field.metadata["help"])
        for alias in field.metadata["aliases"]:
            flags.DEFINE_alias(alias, field.name, flag_values=flag_values)
    flag_kinds.define_accepted(flag_values, ENGINE_ALREADY)
    for short, name in _SHORT_NAMES.items():
        flag_values[short] = flag_values[name]


def engine_options(flag_values: flags.FlagValues, args: list[str]) -> EngineOptions:
    """The model may be a flag or the one positional argument."""
    values = {field.name: getattr(flag_values, field.name) for field in dataclasses.fields(EngineOptions)}
    if len(args) + bool(values["model"]) > 1:
        stray = quoted(args[-1], flag_values)
        raise ValueError(f"Unexpected argument {stray}: the only positional argument is the model.")
    values["model"] = values["model"] or "".join(args)
    return _BinaryOptions.from_keywords(
        **values, **{name: flag_values[name].value for name in ENGINE_ALREADY}
    )


def model_folders(options: EngineOptions) -> dict[str, str | None]:
    """The folders that the engine reads, by what a message calls a file in them."""
    sources = {"model": options.model, "config": options.hf_config_path, "tokenizer": options.tokenizer}
    sources["draft model"] = options.speculation.model
    return {f"the {role}'s file": _folder_of(name) for role, name in sources.items() if name}


def _folder_of(name: str) -> str:
    if os.path.exists(path := os.path.expanduser(name)):
        return path
    from huggingface_hub.constants import HF_HUB_CACHE

    return os.path.join(HF_HUB_CACHE, "models--" + name.replace("/", "--"))


def is_follower(options: EngineOptions) -> bool:
    """Whether this process only runs another's steps.

    It joins the other hosts. Call it before anything can fail on one host alone, so that they hear of that.
    """
    if not options.is_multi_process:
        return False
    _set_up_jax(options)
    from jax._src.distributed import global_state

    return bool(global_state.process_id)


def start_engine(options: EngineOptions) -> Engine:
    """On a follower it never returns."""
    _set_up_jax(options)
    from pagejax.runtime.engine.cluster import lead_or_follow
    from pagejax.runtime.engine.engine import Engine

    return lead_or_follow(options) if options.is_multi_process else Engine(options)


def _set_up_jax(options: EngineOptions) -> None:
    num_devices = options.data_parallel_size * options.tensor_parallel_size
    configure_jax(max(1, num_devices // (options.num_processes or 1)))
    from jax._src.distributed import global_state  # no public name leads to its key-value store

    from pagejax.runtime.device import processes

    if lifeline := processes.join(options):
        signals.join_cluster(global_state.client, global_state.process_id > 0, lifeline.report_failure)


def configure_jax(num_devices: int = 1) -> None:
    """Call it before JAX is imported. What the user has set in the environment stands."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(cache_home / "pagejax" / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES": "-1",
        "JAX_ENABLE_PREEMPTION_SERVICE": "0",  # it would take SIGTERM for itself
    }
    if not sys.stderr.isatty():
        settings["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        settings["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.95"  # JAX would leave a quarter of a GPU unused
    if "xla_force_host_platform_device_count" not in os.environ.get("XLA_FLAGS", ""):
        settings["JAX_NUM_CPU_DEVICES"] = str(num_devices)
    for name, value in settings.items():
        os.environ.setdefault(name, value)
    _drop_empty_programs(os.environ["JAX_COMPILATION_CACHE_DIR"])


def _drop_empty_programs(cache: str) -> None:
    """A process that ends while JAX stores a program leaves an empty file, which JAX would never replace."""
    with contextlib.suppress(OSError), os.scandir(cache) as entries:
        for entry in entries:
            if entry.name.startswith("jit") and entry.name.endswith("-cache") and not entry.stat().st_size:
                os.unlink(entry)
