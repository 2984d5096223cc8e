"""Records transformers' answers. Needs the `reference` extra: python -m tests.models.make_fixtures"""

import json
import tempfile

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.models.reference import CASES, FIXTURES, KEPT_LOGITS, REAL_MODELS, TOKEN_IDS, write_case

PROMPTS = [
    "Once upon a time",
    "The history of the printing press begins in the fifteenth century, when",
    "def fibonacci(n):\n    if n < 2:\n        return n\n    previous, current = 0, 1\n    for",
    "A lighthouse keeper wrote in her log every night for thirty years. She noted the wind, the ships that "
    "passed, the oil that the lamp burned and the birds that rested on the rail. On the night of the great "
    "storm, however, the page holds only a single line, which reads",
]
NEW_TOKENS = 24


def load(name):
    # Eager attention is the one that applies Gemma 2's soft cap.
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()


def record_tiny_logits():
    logits, configs = {}, {}
    for case in CASES:
        with tempfile.TemporaryDirectory() as folder:
            model = load(write_case(folder, case))
            logits[case] = model(torch.tensor(TOKEN_IDS[None])).logits[0, :, KEPT_LOGITS].numpy()
            configs[case] = json.loads(model.config.to_json_string())
    np.savez_compressed(FIXTURES / "tiny_logits.npz", **logits)
    write_lines(
        FIXTURES / "new_spellings.json", "{}", [f'"{k}": {json.dumps(v)}' for k, v in configs.items()]
    )


def record_greedy(short_name, name):
    model, tokenizer = load(name), AutoTokenizer.from_pretrained(name)
    records = []
    for prompt in PROMPTS:
        prompt_ids = tokenizer(prompt).input_ids
        output = model.generate(
            torch.tensor([prompt_ids]),
            do_sample=False,
            max_new_tokens=NEW_TOKENS,
            output_logits=True,
            return_dict_in_generate=True,
        )
        token_ids = output.sequences[0, len(prompt_ids) :].tolist()
        assert len(token_ids) == NEW_TOKENS, f"{name} ends {prompt!r} early: choose another prompt"
        best = torch.cat(output.logits).log_softmax(-1).topk(2).values
        print(name, "least margin over the second token:", (best[:, 0] - best[:, 1]).min().item())
        logprobs = [round(value, 6) for value in best[:, 0].tolist()]
        records.append(
            {"prompt": prompt, "prompt_token_ids": prompt_ids, "token_ids": token_ids, "logprobs": logprobs}
        )
    write_lines(FIXTURES / f"{short_name}_greedy.json", "[]", map(json.dumps, records))


def write_lines(path, brackets, items):
    path.write_text(brackets[0] + "\n" + ",\n".join(items) + "\n" + brackets[1] + "\n")


if __name__ == "__main__":
    with torch.no_grad():
        record_tiny_logits()
        for short_name, name in REAL_MODELS.items():
            record_greedy(short_name, name)
