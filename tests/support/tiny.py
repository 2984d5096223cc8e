"""Tiny random checkpoints in Hugging Face's format, made from a seed with NumPy alone."""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.recent import RECENT

# Ids 0-255 are the bytes, these follow, and pairs of letters fill the rest of the vocabulary.
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
EOS_TOKEN_ID = 258
WINDOW = 8

_COMMON = {
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "hidden_size": 64,
    "intermediate_size": 128,
    "vocab_size": 512,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
_QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
_GEMMA = {"sliding_window": WINDOW, "query_pre_attn_scalar": 24, "tie_word_embeddings": True}
# Their norms' weights are offsets from 1.
_OFFSET_NORMS = ("gemma2", "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
FAMILIES = {
    "llama": ("LlamaForCausalLM", _COMMON),
    "mistral": ("MistralForCausalLM", {**_COMMON, "sliding_window": WINDOW}),
    "qwen2": ("Qwen2ForCausalLM", {**_COMMON, **_QWEN_WINDOW}),
    "qwen3": ("Qwen3ForCausalLM", {**_COMMON, **_QWEN_WINDOW}),
    "gemma2": (
        "Gemma2ForCausalLM",
        {**_COMMON, **_GEMMA, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 8.0},
    ),
    "gemma3_text": (
        "Gemma3ForCausalLM",
        {
            **_COMMON,
            **_GEMMA,
            "sliding_window_pattern": 2,
            "rope_local_base_freq": 100.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "gpt2": (
        "GPT2LMHeadModel",
        {"n_layer": 2, "n_head": 8, "n_embd": 128, "n_positions": 512, "vocab_size": 512},
    ),
    "mixtral": (
        "MixtralForCausalLM",
        {**_COMMON, "sliding_window": WINDOW, "num_local_experts": 8, "num_experts_per_tok": 2},
    ),
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        {
            **_COMMON,
            "num_experts": 8,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 32,
            "norm_topk_prob": True,
        },
    ),
}

CHAT_TEMPLATE = """\
{%- if tools -%}
{{- '<|im_start|>system\\nAnswer <tool_call>{"name": ..., "arguments": ...}</tool_call>.\\n<tools>' -}}
{%- for tool in tools -%}{{- '\\n' ~ (tool | tojson) -}}{%- endfor -%}
{{- '\\n</tools><|im_end|>\\n' -}}
{%- endif -%}
{%- for message in messages -%}
{%- if message.role == 'tool' -%}
{{- '<|im_start|>user\\n<tool_response>\\n' ~ message.content ~ '\\n</tool_response>' -}}
{%- else -%}
{{- '<|im_start|>' ~ message.role ~ '\\n' ~ (message.content or '') -}}
{%- for call in message.tool_calls or [] -%}
{%- set arguments = call.function.arguments -%}
{{- '<tool_call>\\n{"name": "' ~ call.function.name ~ '", "arguments": ' -}}
{{- (arguments if arguments is string else arguments | tojson) ~ '}\\n</tool_call>' -}}
{%- endfor -%}
{%- endif -%}
{{- '<|im_end|>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\\n' -}}{%- endif -%}
"""


def write_tiny_checkpoint(folder, family="llama", *, seed=0, **config_overrides):
    """Writes config, weights and tokenizer into `folder`, and returns it as a Path."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = tiny_config(family, **config_overrides)
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", {"eos_token_id": config["eos_token_id"]})
    save_file(tiny_tensors(config, seed), folder / "model.safetensors", metadata={"format": "pt"})
    _write_tokenizer(folder, config["vocab_size"])
    return folder


def write_json(path, value):
    Path(path).write_text(json.dumps(value, indent=1) + "\n")


def tiny_config(family="llama", **overrides):
    architecture, fields, *_ = (FAMILIES | RECENT)[family]
    names = {"architectures": [architecture], "model_type": family, "torch_dtype": "float32"}
    return {**names, "bos_token_id": None, "eos_token_id": EOS_TOKEN_ID, **fields, **overrides}


def tiny_tensors(config, seed=0):
    """Sharp attention and a weak embedding, so that greedy output varies and depends on the context."""
    family = config["model_type"]
    shapes_of = {"gpt2": _gpt2_shapes} | {name: entry[2] for name, entry in RECENT.items()}
    shapes = shapes_of.get(family, _llama_like_shapes)(config)
    tensors = {}
    for name, shape in shapes.items():
        # RandomState, whose stream NumPy keeps fixed across versions.
        noise = np.random.RandomState([seed, zlib.crc32(name.encode())]).standard_normal(shape)
        if name.endswith("A_log"):  # from heads that remember a hundred tokens to some that soon forget
            values = 0.2 * noise + np.linspace(-5, 0, *shape)
        elif len(shape) == 1:
            is_centred = name.endswith("bias") or (family in _OFFSET_NORMS and ".linear_attn." not in name)
            values = 0.2 * noise + (0 if is_centred else 1)
            if family == "gemma4_text" and name.endswith(("q_norm.weight", "k_norm.weight")):
                values *= 0.6  # its attention has no other scale
        else:
            gain = 1.5 if any(part in name for part in ("q_proj", "k_proj", "c_attn", "lm_head")) else 1
            if "embed_tokens" in name and family.startswith("gemma"):
                gain = 0.4  # Gemma scales its embedding up, and a tied head would then repeat the input
            values = gain * noise / np.sqrt(shape[0] if ".c_" in name else shape[1])
        tensors[name] = values.astype(np.float32)
    return tensors


def _llama_like_shapes(config):
    family, hidden, head_dim = config["model_type"], config["hidden_size"], config["head_dim"]
    q_width, kv_width = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)

    def add(name, *shape, bias=False):
        shapes[f"model.layers.{layer}.{name}.weight"] = shape
        if bias:
            shapes[f"model.layers.{layer}.{name}.bias"] = shape[:1]

    def add_mlp(prefix, width, names=("gate_proj", "up_proj", "down_proj")):
        for name, shape in zip(names, [(width, hidden), (width, hidden), (hidden, width)], strict=True):
            add(f"{prefix}.{name}", *shape, bias=config.get("mlp_bias"))

    for layer in range(config["num_hidden_layers"]):
        norms = ["input", "post_attention"]
        for name in norms + (["pre_feedforward", "post_feedforward"] if family.startswith("gemma") else []):
            add(f"{name}_layernorm", hidden)
        for name, width in [("q", q_width), ("k", kv_width), ("v", kv_width)]:
            add(
                f"self_attn.{name}_proj",
                width,
                hidden,
                bias=family == "qwen2" or config.get("attention_bias"),
            )
        add("self_attn.o_proj", hidden, q_width, bias=config.get("attention_bias"))
        if family in ("qwen3", "qwen3_moe", "gemma3_text"):
            add("self_attn.q_norm", head_dim)
            add("self_attn.k_norm", head_dim)
        if family == "mixtral":
            add("block_sparse_moe.gate", config["num_local_experts"], hidden)
            for expert in range(config["num_local_experts"]):
                add_mlp(f"block_sparse_moe.experts.{expert}", config["intermediate_size"], ("w1", "w3", "w2"))
        elif family == "qwen3_moe" and layer not in config.get("mlp_only_layers", []):
            add("mlp.gate", config["num_experts"], hidden)
            for expert in range(config["num_experts"]):
                add_mlp(f"mlp.experts.{expert}", config["moe_intermediate_size"])
        else:
            add_mlp("mlp", config["intermediate_size"])
    return shapes


def _gpt2_shapes(config):
    hidden = config["n_embd"]
    width = config.get("n_inner") or 4 * hidden
    layer = {
        "ln_1": (hidden,),
        "ln_2": (hidden,),
        "attn.c_attn": (hidden, 3 * hidden),
        "attn.c_proj": (hidden, hidden),
        "mlp.c_fc": (hidden, width),
        "mlp.c_proj": (width, hidden),
    }
    biased = {f"h.{i}.{name}": shape for i in range(config["n_layer"]) for name, shape in layer.items()}
    shapes = {"wte.weight": (config["vocab_size"], hidden), "wpe.weight": (config["n_positions"], hidden)}
    for name, shape in {**biased, "ln_f": (hidden,)}.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return {f"transformer.{name}": shape for name, shape in shapes.items()}


def _write_tokenizer(folder, vocab_size):
    # Byte-level BPE spells the printable bytes as themselves, and the others from U+0100 on.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(char for char in alphabet if ord(char) > 255))
    tokens = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    tokens += SPECIAL_TOKENS
    letters = "etaoinshrdlucmfw"
    merges = [(a, b) for a in letters for b in letters][: max(vocab_size - len(tokens), 0)]
    tokens += [a + b for a, b in merges]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT_TEMPLATE}
    write_json(folder / "tokenizer_config.json", {**settings, "eos_token": SPECIAL_TOKENS[-1]})
