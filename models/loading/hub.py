"""Finds a model's files: in a folder, in the Hugging Face cache, or else on the hub."""

import contextlib
from pathlib import Path

from pagejax.models.loading.safetensors_files import INDEX_FILE, weight_files

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
GENERATION_FILE = "generation_config.json"
TOKENIZER_FILES = (
    *_VOCABULARY_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)


def find_folder(model: str) -> tuple[Path, bool]:
    """The folder with everything but perhaps the weights, and whether `model` is a hub id."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        return path.resolve(), False
    if path.is_file():
        raise ValueError(f"{model} is a file. Give the folder that holds config.json and the weights.")
    if not model or model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise ValueError(
            f"There is no folder {model!r}. Give a model folder, or a hub id such as owner/name."
        )

    import huggingface_hub

    patterns = ["config.json", INDEX_FILE, GENERATION_FILE, *TOKENIZER_FILES]
    with contextlib.suppress(OSError, ValueError):
        folder = Path(
            huggingface_hub.snapshot_download(model, allow_patterns=patterns, local_files_only=True)
        )
        # Another library may have cached the tokenizer alone.
        needed = (["config.json"], _VOCABULARY_FILES, [INDEX_FILE, "model.safetensors"])
        if all(any((folder / name).exists() for name in names) for names in needed):
            return folder, True
    try:
        return _download(model, patterns), True
    except ValueError:
        # Offline, a cache that another library filled may lack only files that do not matter.
        with contextlib.suppress(ValueError):
            if isinstance(config := huggingface_hub.try_to_load_from_cache(model, "config.json"), str):
                return Path(config).parent, True
        raise


def download_weights(model: str, folder: Path) -> None:
    """Completes a snapshot from `find_folder` with the weights of the same revision."""
    if missing := [str(path.relative_to(folder)) for path in weight_files(folder) if not path.exists()]:
        _download(model, missing, revision=folder.name)


def _download(model: str, patterns: list[str], revision: str | None = None) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=patterns, revision=revision))
    except Exception as error:  # the client lets its HTTP library's errors through, and those share no base
        reason = " ".join(str(error).split()[:60])
        raise ValueError(
            f"{model!r} is no local folder, and fetching it from the Hugging Face hub failed. Check the "
            f"name and the connection; a gated or private model needs `hf auth login`. The hub said: {reason}"
        ) from error
