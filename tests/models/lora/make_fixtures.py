"""Records peft's answers. Needs the `reference` extra: python -m tests.models.lora.make_fixtures

For each case, peft writes an adapter and gives its logits, and then reads one of ours and gives those.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import peft
import torch

from pagejax.models import load_model, save_lora
from tests.models.lora.cases import CASES, PEFT, our_adapter
from tests.models.make_fixtures import load
from tests.models.reference import KEPT_LOGITS, TOKEN_IDS, write_case


def logits_of(model):
    return model.eval()(torch.tensor(TOKEN_IDS[None, :8])).logits[0, :, KEPT_LOGITS].numpy()


def record(case, options, scratch):
    base = write_case(scratch / "base", case)
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **{"r": 1, **options})
    theirs = peft.get_peft_model(load(base), config)
    for name, weight in theirs.named_parameters():
        if "lora_" in name:
            weight.copy_((weight / 4).bfloat16())
    answers = {f"{case}.theirs": logits_of(theirs)}
    theirs.bfloat16().save_pretrained(scratch / "theirs")
    (PEFT / case).mkdir(parents=True)
    shutil.copy(scratch / "theirs/adapter_model.safetensors", PEFT / case)
    settings = json.loads((scratch / "theirs/adapter_config.json").read_text())
    (PEFT / case / "adapter_config.json").write_text(
        json.dumps(settings | {"base_model_name_or_path": case}) + "\n"
    )

    save_lora(our_adapter(load_model(base)), scratch / "ours")
    ours = peft.PeftModel.from_pretrained(load(base), scratch / "ours")
    names = sorted(peft.get_peft_model_state_dict(ours))
    return answers | {f"{case}.ours": logits_of(ours), f"{case}.names": np.array(names)}


if __name__ == "__main__":
    shutil.rmtree(PEFT, ignore_errors=True)
    answers = {}
    for case, options in CASES.items():
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            answers |= record(case, options, Path(scratch))
    np.savez_compressed(PEFT / "answers.npz", **answers)
