"""The sizes of published models, and an engine for one that allocates nothing."""

import json

from pagejax.runtime.device.programs import Programs
from pagejax.runtime.device.setup.blueprint import draw_up
from pagejax.runtime.values.options import EngineOptions


def _config(family, *, layers, hidden, mlp, heads, kv_heads, head_dim, vocab, context, **more):
    return {
        "model_type": family,
        "architectures": [f"{family.title().replace('_', '')}ForCausalLM"],
        "torch_dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "vocab_size": vocab,
        "max_position_embeddings": context,
        "tie_word_embeddings": False,
        **more,
    }


# fmt: off
TINY = _config(
    "llama", layers=2, hidden=48, mlp=90, heads=9, kv_heads=3, head_dim=64, vocab=300, context=2048,
)
SMOLLM2 = _config(
    "llama", layers=30, hidden=576, mlp=1536, heads=9, kv_heads=3, head_dim=64, vocab=49152, context=8192,
    tie_word_embeddings=True,
)
LLAMA_8B = _config(
    "llama", layers=32, hidden=4096, mlp=14336, heads=32, kv_heads=8, head_dim=128, vocab=128256,
    context=131072, rope_theta=5e5,
    rope_scaling={
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
)
LLAMA_70B = _config(
    "llama", layers=80, hidden=8192, mlp=28672, heads=64, kv_heads=8, head_dim=128, vocab=128256,
    context=8192, rope_theta=5e5,
)
QWEN3_8B = _config(
    "qwen3", layers=36, hidden=4096, mlp=12288, heads=32, kv_heads=8, head_dim=128, vocab=151936,
    context=32768, rope_theta=1e6,
)
QWEN3_30B_A3B = _config(
    "qwen3_moe", layers=48, hidden=2048, mlp=6144, heads=32, kv_heads=4, head_dim=128, vocab=151936,
    context=40960, rope_theta=1e6, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768,
    norm_topk_prob=True,
)
# fmt: on


def blueprint(folder, config, target=None, **options):
    """With the engine's defaults but for `options`; on the CPU unless there is a `target`."""
    (folder / "config.json").write_text(json.dumps(config))
    options = EngineOptions(model=str(folder), load_format="dummy", **options)
    if target is None:
        return draw_up(options)
    devices = target.devices(options.data_parallel_size * options.tensor_parallel_size)
    return draw_up(options, devices=devices, memory_bytes=target.memory_bytes)


def lower_step(engine, bucket):
    return Programs(engine).lower(("forward", bucket))
