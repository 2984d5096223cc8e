"""A family's decoder under another head: a score for reward models and classifiers, or none."""

from dataclasses import replace
from pathlib import Path

from pagejax.models.config import DecoderConfig, Fields, read_json
from pagejax.models.families import FAMILIES
from pagejax.models.families.shared import Family

SCORE, BARE = "ForSequenceClassification", "Model"  # how transformers' names for them end
POOLING_FILES = ("modules.json", "1_Pooling/config.json")  # sentence-transformers'
_MAX_LABELS = 2**20


def stem(family: Family) -> str:
    return family.architecture.removesuffix("LMHeadModel").partition("For")[0]


def find_head(names: list[str], fields: Fields) -> tuple[Family, str] | None:
    """With an auto_map, the name is that of code in the checkpoint, which may compute anything."""
    found = [
        (family, head)
        for family in FAMILIES
        for head in (SCORE, BARE)
        if {stem(family) + head, f"{stem(family)}Text{head}"} & set(names) and not fields.get("auto_map")
    ]
    if any(family.architecture in names for family in FAMILIES):
        return None
    return min(found, key=lambda pair: pair[0].model_type != fields.get("model_type"), default=None)


def with_head(config: DecoderConfig, head: str, fields: Fields) -> DecoderConfig:
    num_labels = len(fields.section("id2label")) or 2
    if fields.get("num_labels") is not None:
        num_labels = fields.size("num_labels", maximum=_MAX_LABELS)
    return replace(config, generates=False, tied_head=True, num_labels=num_labels if head == SCORE else 0)


def why_no_embeddings(folder: Path) -> str | None:
    """sentence-transformers' files say how a model was meant to be pooled."""
    modules, pooling = (folder / name for name in POOLING_FILES)
    if pooling.exists():
        settings = read_json(pooling)
        modes = [name for name, value in settings.items() if name.startswith("pooling_mode_") and value]
        modes += [f"pooling_mode_{settings['pooling_mode']}"] if settings.get("pooling_mode") else []
        if set(modes) != {"pooling_mode_lasttoken"}:
            asked = " and ".join(modes) or "a mean"
            return f"The model's {POOLING_FILES[1]} asks for {asked}, and pagejax takes the last token."
    if modules.exists() and b'.Dense"' in modules.read_bytes():
        return "The model's modules.json has a Dense module after the pooling, which pagejax does not apply."
    return None
