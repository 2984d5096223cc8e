"""Real checkpoints' quirks pass, and broken ones are refused by name."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from pagejax.models import ModelShape, load_model, open_model
from tests.models.running import make_mesh
from tests.support.tiny import EOS_TOKEN_ID, tiny_config, write_json, write_tiny_checkpoint


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file({name: np.ascontiguousarray(x) for name, x in change(load_file(path)).items()}, path)
    return folder


def without(tensors, name):
    return {key: x for key, x in tensors.items() if key != name}


def assert_same_weights(folder, original):
    params = open_model(folder).bind(make_mesh(1, 2), jnp.float32).load_params()
    jax.tree.map(np.testing.assert_array_equal, params, load_model(original).params)


def split_into_two_files(folder):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    files = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: x for name, x in tensors.items() if files[name] == file}, folder / file)
    write_json(folder / "model.safetensors.index.json", {"weight_map": files})
    return folder


def test_what_a_source_knows(tmp_path):
    folder = write_tiny_checkpoint(tmp_path, torch_dtype="bfloat16")
    write_json(folder / "generation_config.json", {"eos_token_id": [3, 4], "top_k": 5})
    source = open_model(folder)
    sizes = {"num_layers": 2, "num_heads": 8, "num_kv_heads": 4, "head_dim": 16, "hidden_size": 64}
    assert source.shape == ModelShape(**sizes, vocab_size=512, max_model_len=512, activation_width=256)
    assert (source.dtype, source.eos_token_ids, source.generation_config["top_k"]) == (
        jnp.bfloat16,
        (3, 4),
        5,
    )
    (folder / "generation_config.json").unlink()
    assert (open_model(folder).generation_config, open_model(folder).eos_token_ids) == ({}, (EOS_TOKEN_ID,))


def test_sharded_files(tmp_path, case_folder):
    assert_same_weights(
        split_into_two_files(write_tiny_checkpoint(tmp_path, "mixtral")), case_folder("mixtral")
    )
    (tmp_path / "model-1.safetensors").unlink()
    with pytest.raises(ValueError, match=r"model-1\.safetensors is missing"):
        open_model(tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(ValueError, match=r"index\.json is missing"):
        open_model(tmp_path)


def fused_experts(tensors):
    for prefix in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
        gate, up, down = (
            np.stack([tensors.pop(f"{prefix}.{expert}.{name}_proj.weight") for expert in range(8)])
            for name in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": np.concatenate([gate, up], axis=1), f"{prefix}.down_proj": down}
    return tensors


EMBEDDING, ONES = "model.embed_tokens.weight", np.ones(8, np.float32)
EXPERT = "model.layers.1.mlp.experts.5.up_proj.weight"


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("llama", lambda t: {**t, "model.layers.0.self_attn.rotary_emb.inv_freq": ONES}),
        ("gemma2", lambda t: {**t, "lm_head.weight": t[EMBEDDING]}),
        ("gemma2", lambda t: {**without(t, EMBEDDING), "lm_head.weight": t[EMBEDDING]}),
        ("gpt2", lambda t: {**t, "transformer.h.0.attn.bias": ONES > 0, "h.0.attn.masked_bias": ONES}),
        ("qwen3_moe", fused_experts),
        ("llama", lambda t: {"v_head.summary.bias": ONES, **{f"pretrained_model.{k}": t[k] for k in t}}),
        ("llama", lambda t: {**t, "norm.weight": t["model.norm.weight"]}),
        ("llama", lambda t: {f"_orig_mod.{k}".replace("mlp", "_fsdp_wrapped_module.mlp"): t[k] for k in t}),
    ],
)
def test_harmless_differences(family, change, tmp_path, case_folder):
    assert_same_weights(rewrite(write_tiny_checkpoint(tmp_path, family), change), case_folder(family))


def test_the_text_decoder_of_a_gemma_3_with_vision(tmp_path, case_folder):
    rewrite(
        write_tiny_checkpoint(tmp_path, "gemma3_text"),
        lambda t: {"vision_tower.probe": ONES, **{f"language_model.{name}": x for name, x in t.items()}},
    )
    config = {"architectures": ["Gemma3ForConditionalGeneration"], "text_config": tiny_config("gemma3_text")}
    write_json(tmp_path / "config.json", config)
    assert_same_weights(tmp_path, case_folder("gemma3_text"))


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("llama", lambda t: without(t, "lm_head.weight"), r"lacks lm_head\.weight"),
        (
            "llama",
            lambda t: {**t, "model.layers.0.self_attn.q_proj.bias": ONES},
            r"no place for .*q_proj\.bias",
        ),
        ("llama", lambda t: {**t, "model.norm.weight": ONES}, r"norm\.weight has the shape \(8,\)"),
        ("llama", lambda t: {**t, EMBEDDING: t[EMBEDDING].astype(np.int8)}, "I8, but .* no quantization_c"),
        ("gemma2", lambda t: {**t, "lm_head.weight": -t[EMBEDDING]}, "tie_word_embeddings"),
        ("llama", lambda t: {**t, "norm.weight": -t["model.norm.weight"]}, "give different values"),
        ("qwen3_moe", lambda t: {**t, EXPERT: t[EXPERT].astype(np.int8)}, r"experts\.5.*I8"),
        ("gpt2", lambda t: {**t, "transformer.h.0.attn.c_attn.bias": np.ones(385)}, "qkv_proj.bias"),
        (
            "qwen3_moe",
            lambda t: without(t, "model.layers.1.mlp.experts.5.up_proj.weight"),
            r"experts\.5\.up_proj",
        ),
    ],
)
def test_bad_tensors(family, change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        open_model(rewrite(write_tiny_checkpoint(tmp_path, family), change))


@pytest.mark.parametrize("place", [(0, 0), (65_535, 63), (65_536, 0), (69_999, 63)])
def test_one_changed_element_unties_a_head(place, tmp_path):
    write_json(tmp_path / "config.json", tiny_config("gemma2", vocab_size=70_000))
    embedding, head = np.zeros((2, 70_000, 64), np.float16)
    head[place] = 1
    save_file({EMBEDDING: embedding, "lm_head.weight": head}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="tie_word_embeddings"):
        open_model(tmp_path)


def test_without_a_stated_dtype_the_weights_decide(tmp_path):
    write_tiny_checkpoint(tmp_path, torch_dtype=None)
    rewrite(tmp_path, lambda t: {name: x.astype(jnp.bfloat16) if x.ndim > 1 else x for name, x in t.items()})
    assert open_model(tmp_path).dtype == jnp.bfloat16


def test_files_that_would_change_the_model_are_not_passed_over(tmp_path, caplog):
    write_json(write_tiny_checkpoint(tmp_path) / "adapter_config.json", {})
    open_model(tmp_path)
    assert "adapter is not applied" in caplog.text
    write_json(tmp_path / "config.json", tiny_config(transformers_weights="tuned.safetensors"))
    with pytest.raises(ValueError, match="transformers_weights"):
        open_model(tmp_path)
    (tmp_path / "chat_template.jinja").symlink_to("../../blobs/absent")
    with pytest.raises(ValueError, match=r"chat_template\.jinja is a link to a missing file"):
        open_model(tmp_path)


@pytest.mark.parametrize("kept_bytes", [0, 100, -1])
def test_truncated_weights(kept_bytes, tmp_path):
    path = write_tiny_checkpoint(tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
        open_model(tmp_path)


def test_weights_that_change_after_the_model_is_opened(tmp_path):
    path = write_tiny_checkpoint(tmp_path) / "model.safetensors"
    os.utime(path, (0, 0))
    source = open_model(tmp_path)
    write_tiny_checkpoint(tmp_path, seed=1)
    with pytest.raises(ValueError, match="has changed since"):
        load_model(source)
    path.write_bytes(b"")
    with pytest.raises(ValueError, match=r"Cannot read .*model\.safetensors any more"):
        load_model(source)


@pytest.mark.parametrize(
    ("name", "message"),
    [("adapter_config.json", "merge it"), ("params.json", "own format"), ("q4.gguf", "a GGUF file")],
)
def test_a_folder_of_another_format_is_named(name, message, tmp_path):
    (tmp_path / name).touch()
    with pytest.raises(ValueError, match=message):
        open_model(tmp_path)


def test_weights_are_needed_only_to_load_them(tmp_path):
    write_json(tmp_path / "config.json", tiny_config())
    with pytest.raises(ValueError, match=r"is missing.*dummy"):
        open_model(tmp_path)
    with pytest.raises(ValueError, match="weights=False"):
        open_model(tmp_path, weights=False).bind(make_mesh(), jnp.float32).load_params()


def test_bad_paths(tmp_path):
    with pytest.raises(ValueError, match="There is no folder"):
        open_model(tmp_path / "absent")
    with pytest.raises(ValueError, match=r"has no config\.json"):
        open_model(tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ValueError, match=r"config\.json as JSON"):
        open_model(tmp_path)
    with pytest.raises(ValueError, match="is a file"):
        open_model(tmp_path / "config.json")
    with pytest.raises(ValueError, match="load_format"):
        open_model(tmp_path, "pt")


@pytest.mark.slow
def test_a_cached_hub_model_opens_offline_without_devices_or_heavy_imports(tmp_path):
    repository, commit = tmp_path / "models--owner--tiny", "0" * 40
    write_tiny_checkpoint(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    script = """if True:
        import sys
        from pagejax.models import open_model
        print(open_model("owner/tiny").folder.name)
        print({"transformers", "torch", "orbax.checkpoint"} & set(sys.modules))
        open_model("owner/absent")
    """
    env = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1", "JAX_PLATFORMS": "no_such_platform"}
    env = {**os.environ, **env, "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(
        [sys.executable, "-c", script], env=env, capture_output=True, text=True, timeout=120
    )
    assert result.stdout == f"{commit}\nset()\n", result.stderr
    assert "ValueError: 'owner/absent' is no local folder" in result.stderr
