"""Records transformers' answers. Needs the `reference` extra: python -m tests.models.make_fixtures

With the argument `tiny`, it leaves the real models out.
"""

import json
import sys
import tempfile

import numpy as np
import torch
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from tests.models.families.published import PUBLISHED
from tests.models.reference import (
    CASES,
    FIXTURES,
    HEADS,
    KEPT_LOGITS,
    POOLED_LENGTHS,
    REAL_MODELS,
    RECENT_CASES,
    TOKEN_IDS,
    WRAPPERS,
    assert_matches_transformers,
    export,
    write_case,
    write_with_head,
    write_wrapped,
)
from tests.support.tiny import write_json

PROMPTS = [
    "Once upon a time",
    "The history of the printing press begins in the fifteenth century, when",
    "def fibonacci(n):\n    if n < 2:\n        return n\n    previous, current = 0, 1\n    for",
    "A lighthouse keeper wrote in her log every night for thirty years. She noted the wind, the ships that "
    "passed, the oil that the lamp burned and the birds that rested on the rail. On the night of the great "
    "storm, however, the page holds only a single line, which reads",
]
NEW_TOKENS = 24


def load(name, kind=AutoModelForCausalLM, strict=False):
    # Eager attention is the one that applies Gemma 2's soft cap.
    model, report = kind.from_pretrained(
        name,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"] and not (strict and report["unexpected_keys"]), report
    return model.eval()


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


def record_tiny_training():
    """Each next token's logprob, and of their mean the gradient and the slope along a second checkpoint."""
    records, ids = {}, torch.tensor(TOKEN_IDS)
    for case in RECENT_CASES:
        with tempfile.TemporaryDirectory() as folder, torch.enable_grad():
            model = load(write_case(f"{folder}/0", case))
            direction = load(write_case(f"{folder}/1", case, seed=1)).state_dict()
            weights = dict(model.named_parameters())
            weights |= {
                name: each.requires_grad_() for name, each in model.named_buffers() if name in direction
            }
            logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
            logprobs.mean().backward()
        slope = sum(
            (each.grad * direction[name]).sum() for name, each in weights.items() if each.grad is not None
        )
        gradient = model.get_input_embeddings().weight.grad[ids][:, KEPT_LOGITS]
        for name, value in {"logprobs": logprobs, "slope": slope, "gradient": gradient}.items():
            records[f"{case}.{name}"] = value.detach().numpy()
    np.savez_compressed(FIXTURES / "tiny_training.npz", **records)


def record_pooled():
    """Of each prefix of the tokens that ends at one of `POOLED_LENGTHS`."""
    records = {}
    for case in HEADS:
        with tempfile.TemporaryDirectory() as folder:
            is_bare = "SequenceClassification" not in HEADS[case][1]
            model = load(
                write_with_head(folder, case), AutoModel if is_bare else AutoModelForSequenceClassification
            )
            outputs = [model(torch.tensor(TOKEN_IDS[None, :length])) for length in POOLED_LENGTHS]
        records[case] = np.stack(
            [each.last_hidden_state[0, -1] if is_bare else each.logits[0] for each in outputs]
        )
    np.savez_compressed(FIXTURES / "tiny_pooled.npz", **records)


def check_exports():
    """Records nothing: transformers must load each export whole, and give the recorded answers."""
    for case, wrapper in [*((case, None) for case in CASES), *WRAPPERS.items()]:
        with tempfile.TemporaryDirectory() as folder:
            source = write_wrapped(f"{folder}/in", case) if wrapper else write_case(f"{folder}/in", case)
            model = load(export(source, f"{folder}/out"), strict=True)
            assert_matches_transformers(model(torch.tensor(TOKEN_IDS[None])).logits[0].numpy(), case)
        print("transformers agrees with the export of", case, wrapper or "")
    for case in HEADS:
        with tempfile.TemporaryDirectory() as folder:
            kind = (
                AutoModelForSequenceClassification
                if "SequenceClassification" in HEADS[case][1]
                else AutoModel
            )
            source = write_with_head(f"{folder}/in", case)
            models = load(source, kind), load(export(source, f"{folder}/out"), kind, strict=True)
            torch.testing.assert_close(*(model(torch.tensor(TOKEN_IDS[None]))[0] for model in models))


def record_published():
    """What transformers builds from each config. The weights are shapes only."""
    lines = []
    for name, (values, _) in PUBLISHED.items():
        with tempfile.TemporaryDirectory() as folder:
            plain = {
                key: value for key, value in values.items() if key not in ("auto_map", "quantization_config")
            }
            if plain["model_type"] == "kimi_k2":  # which transformers knows only inside kimi_k25
                plain["model_type"] = "deepseek_v3"
            write_json(f"{folder}/config.json", plain)
            whole = AutoConfig.from_pretrained(folder)
        config = whole.get_text_config()
        dtype = str(whole.dtype or config.dtype or torch.float32).removeprefix("torch.")
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        body = model.base_model
        rotary = type(body.rotary_emb)(config) if hasattr(body, "rotary_emb") else None
        layers = []
        for index, layer in enumerate(body.h if rotary is None else body.layers):
            if hasattr(layer, "linear_attn"):
                layers.append({"window": None, "scale": None, "rope": None})
                continue
            attention, rope = layer.attn if rotary is None else layer.self_attn, None
            if rotary is not None and getattr(attention, "use_rope", True):
                kind = "" if hasattr(rotary, "inv_freq") else f"{config.layer_types[index]}_"
                frequencies = getattr(rotary, f"{kind}inv_freq")[::8].tolist()
                rope = [getattr(rotary, f"{kind}attention_scaling"), *frequencies]
            window = getattr(attention, "sliding_window", getattr(config, "sliding_window", None))
            layers.append({"window": window, "scale": attention.scaling, "rope": rope})
        kinds = [layer for index, layer in enumerate(layers) if layer not in layers[:index]]
        stored = model.state_dict()
        buffers = sum(each.numel() for key, each in model.named_buffers() if key in stored)
        record = {
            "dtype": dtype,
            "num_weights": model.num_parameters() + buffers,
            "norm_eps": config.layer_norm_epsilon if rotary is None else config.rms_norm_eps,
            "experts_per_token": getattr(
                config, "num_experts_per_tok", getattr(config, "top_k_experts", None)
            ),
            "layers": [kinds.index(layer) for layer in layers],
            "kinds": kinds,
        }
        lines.append(f'"{name}": {json.dumps(record)}')
    write_lines(FIXTURES / "published.json", "{}", lines)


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
        record_tiny_training()
        record_pooled()
        record_published()
        check_exports()
        for short_name, name in REAL_MODELS.items():
            if "tiny" not in sys.argv:
                record_greedy(short_name, name)
