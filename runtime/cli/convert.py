"""Writes a model's weights, config and tokenizer as one folder: Orbax, for any mesh, or Hugging Face's.

pagejax convert HuggingFaceTB/SmolLM2-135M-Instruct --output=smollm2
pagejax convert run/checkpoints/1200 --hf_config_path=HuggingFaceTB/SmolLM2-135M-Instruct --output=tuned
pagejax convert HuggingFaceTB/SmolLM2-135M-Instruct --quantization=int8 --output=smollm2-int8
pagejax convert tuned --format=huggingface --output=tuned-for-transformers
"""

import os
from pathlib import Path

from absl import flags


def define_flags(flag_values: flags.FlagValues) -> None:
    for name, text in (
        ("model", "A hub id, a Hugging Face folder, an Orbax folder or a trainer's step folder."),
        ("hf_config_path", "Where config.json and the tokenizer are, if the model has only weights."),
        ("output", "The folder to write."),
        ("quantization", "fp8, int8 or int4 quantises the weights. Quantised ones stay as they are."),
    ):
        flags.DEFINE_string(name, None, text, flag_values=flag_values)
    choices = ["auto", "float32", "bfloat16", "float16"]
    text = "auto keeps the checkpoint's, and is float32 for a step folder."
    flags.DEFINE_enum("dtype", "auto", choices, text, flag_values=flag_values)
    text = "huggingface writes safetensors for transformers, in floats."
    flags.DEFINE_enum("format", "orbax", ["orbax", "huggingface"], text, flag_values=flag_values)
    flags.DEFINE_bool("overwrite", False, "Replace an earlier checkpoint there.", flag_values=flag_values)


def run(flag_values: flags.FlagValues, args: list[str]) -> None:
    models = args + [flag_values.model] * bool(flag_values.model)
    if len(models) != 1 or not flag_values.output:
        raise ValueError("Give one model and --output: pagejax convert MODEL --output=FOLDER")
    if flag_values.quantization and flag_values.format == "huggingface":
        raise ValueError("--format=huggingface writes floats. Leave --quantization out.")
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # the model need not fit on one accelerator
    from pagejax.models import load_model, open_model, save_checkpoint
    from pagejax.models.loading.orbax_files import is_step_folder
    from pagejax.models.quantization import check_name
    from pagejax.models.saving import prepare_target, target_folder

    check_name(flag_values.quantization)
    target = target_folder(flag_values.output)
    for name in filter(None, (models[0], flag_values.hf_config_path)):
        if (path := Path(name).expanduser().resolve()).exists() and path.is_relative_to(target):
            raise ValueError(f"--output would overwrite the input {name}. Choose another folder.")
    prepare_target(target, flag_values.overwrite)
    source = open_model(models[0], config=flag_values.hf_config_path)
    # A trainer's weights may be wider than the config of the model that it started from says.
    stored = "float32" if is_step_folder(Path(models[0]).expanduser()) else source.dtype
    dtype = stored if flag_values.dtype == "auto" else flag_values.dtype
    params = load_model(source, dtype=dtype, quantization=flag_values.quantization).params
    save_checkpoint(source, params, flag_values.output, flag_values.overwrite, format=flag_values.format)
    print(f"Wrote {flag_values.output}")
