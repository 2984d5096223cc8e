"""The recent families' tiny configs, and their tensors as published checkpoints name them. See tiny.py."""

_SIZES = {
    **{"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 16},
    **{"hidden_size": 64, "intermediate_size": 128, "vocab_size": 512, "max_position_embeddings": 512},
    **{"rms_norm_eps": 1e-5, "tie_word_embeddings": False, "pad_token_id": None},
}
_WINDOW = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_GROUPED = {
    **{"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3},
    **{"moe_intermediate_size": 32, "n_shared_experts": 2, "first_k_dense_replace": 1},
    "routed_scaling_factor": 1.5,
}


class Shapes(dict):
    """Starts with the tensors outside the layers. `layers` sets where `add` puts the others."""

    def __init__(self, config):
        self.config, self.hidden = config, config["hidden_size"]
        table = (config["vocab_size"], self.hidden)
        super().__init__({"model.embed_tokens.weight": table, "model.norm.weight": (self.hidden,)})
        if not config["tie_word_embeddings"]:
            self["lm_head.weight"] = table

    def layers(self, norms=("input", "post_attention")):
        for layer in range(self.config["num_hidden_layers"]):
            self.prefix = f"model.layers.{layer}"
            for name in norms:
                self.add(f"{name}_layernorm", self.hidden)
            yield layer

    def put(self, name, *shape):
        self[f"{self.prefix}.{name}"] = shape

    def add(self, name, *shape, bias=False):
        self.put(f"{name}.weight", *shape)
        if bias:
            self.put(f"{name}.bias", shape[0])

    def attention(self, inputs="qkv", normed="", head_dim=None, kv_heads=None, biased=""):
        head_dim, kv_heads = (
            head_dim or self.config["head_dim"],
            kv_heads or self.config["num_key_value_heads"],
        )
        q_width = self.config["num_attention_heads"] * head_dim
        for name in inputs:
            width = q_width if name == "q" else kv_heads * head_dim
            self.add(f"self_attn.{name}_proj", width, self.hidden, bias=name in biased)
        self.add("self_attn.o_proj", self.hidden, q_width, bias="o" in biased)
        for name in normed:
            self.add(f"self_attn.{name}_norm", head_dim)

    def mlp(self, name="mlp", width=None):
        width = width or self.config["intermediate_size"]
        self.add(f"{name}.gate_proj", width, self.hidden)
        self.add(f"{name}.up_proj", width, self.hidden)
        self.add(f"{name}.down_proj", self.hidden, width)

    def grouped_experts(self, layer):
        count, width = self.config["n_routed_experts"], self.config["moe_intermediate_size"]
        if layer < self.config["first_k_dense_replace"]:
            return self.mlp()
        self.add("mlp.gate", count, self.hidden)
        self.put("mlp.gate.e_score_correction_bias", count)
        self.mlp("mlp.shared_experts", width * self.config["n_shared_experts"])
        for expert in range(count):
            self.mlp(f"mlp.experts.{expert}", width)


def _gemma4(config):
    shapes, hidden, own = Shapes(config), config["hidden_size"], config["hidden_size_per_layer_input"]
    if own:
        shapes["model.embed_tokens_per_layer.weight"] = (
            config["vocab_size"],
            own * config["num_hidden_layers"],
        )
        shapes["model.per_layer_model_projection.weight"] = (own * config["num_hidden_layers"], hidden)
        shapes["model.per_layer_projection_norm.weight"] = (own,)
    for layer in shapes.layers(("input", "post_attention", "pre_feedforward", "post_feedforward")):
        if config["layer_types"][layer] == "sliding_attention":
            shapes.attention(normed="qk")  # the published files have K and V in the sharing layers too
        elif config.get("attention_k_eq_v"):
            shapes.attention("qk", "qk", config["global_head_dim"], config["num_global_key_value_heads"])
        else:
            shapes.attention("qkv", "qk", config["global_head_dim"])
        shares = layer >= config["num_hidden_layers"] - config["num_kv_shared_layers"]
        shapes.mlp(width=config["intermediate_size"] * (1 + (shares and config["use_double_wide_mlp"])))
        shapes.put("layer_scalar", 1)
        if own:
            shapes.add("per_layer_input_gate", own, hidden)
            shapes.add("per_layer_projection", hidden, own)
            shapes.add("post_per_layer_input_norm", hidden)
        if config.get("enable_moe_block"):
            count, width = config["num_experts"], config["moe_intermediate_size"]
            shapes.add("router.proj", count, hidden)
            shapes.put("router.scale", hidden)
            shapes.put("router.per_expert_scale", count)
            shapes.put("experts.gate_up_proj", count, 2 * width, hidden)
            shapes.put("experts.down_proj", count, hidden, width)
            for name in ("post_feedforward_layernorm_1", "post_feedforward_layernorm_2"):
                shapes.add(name, hidden)
            shapes.add("pre_feedforward_layernorm_2", hidden)
    return shapes


def _gpt_oss(config):
    shapes, count, width = Shapes(config), config["num_local_experts"], config["intermediate_size"]
    for _ in shapes.layers():
        shapes.attention(biased="qkvo")
        shapes.put("self_attn.sinks", config["num_attention_heads"])
        shapes.add("mlp.router", count, shapes.hidden, bias=True)
        shapes.put("mlp.experts.gate_up_proj", count, shapes.hidden, 2 * width)
        shapes.put("mlp.experts.gate_up_proj_bias", count, 2 * width)
        shapes.put("mlp.experts.down_proj", count, width, shapes.hidden)
        shapes.put("mlp.experts.down_proj_bias", count, shapes.hidden)
    return shapes


def _deepseek_v3(config):
    shapes, heads, bias = Shapes(config), config["num_attention_heads"], config.get("attention_bias")
    rank, query_rank = config["kv_lora_rank"], config["q_lora_rank"]
    plain, rope, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    for layer in shapes.layers():
        if query_rank:
            shapes.add("self_attn.q_a_proj", query_rank, shapes.hidden, bias=bias)
            shapes.add("self_attn.q_a_layernorm", query_rank)
            shapes.add("self_attn.q_b_proj", heads * (plain + rope), query_rank)
        else:
            shapes.add("self_attn.q_proj", heads * (plain + rope), shapes.hidden)
        shapes.add("self_attn.kv_a_proj_with_mqa", rank + rope, shapes.hidden, bias=bias)
        shapes.add("self_attn.kv_a_layernorm", rank)
        shapes.add("self_attn.kv_b_proj", heads * (plain + value), rank)
        shapes.add("self_attn.o_proj", shapes.hidden, heads * value, bias=bias)
        shapes.grouped_experts(layer)
    return shapes


def _glm4_moe(config):
    shapes = Shapes(config)
    for layer in shapes.layers():
        shapes.attention(normed="qk" * config["use_qk_norm"], biased="qkv" * config["attention_bias"])
        shapes.grouped_experts(layer)
    return shapes


def _phi3(config):
    shapes, heads, width = Shapes(config), config["num_attention_heads"], config["intermediate_size"]
    head_dim = shapes.hidden // heads
    for _ in shapes.layers():
        shapes.add(
            "self_attn.qkv_proj", (heads + 2 * config["num_key_value_heads"]) * head_dim, shapes.hidden
        )
        shapes.add("self_attn.o_proj", shapes.hidden, shapes.hidden)
        shapes.add("mlp.gate_up_proj", 2 * width, shapes.hidden)
        shapes.add("mlp.down_proj", shapes.hidden, width)
    return shapes


def _olmo3(config):
    shapes = Shapes(config)
    for _ in shapes.layers(("post_attention", "post_feedforward")):
        shapes.attention()
        shapes.add("self_attn.q_norm", config["num_attention_heads"] * config["head_dim"])
        shapes.add("self_attn.k_norm", config["num_key_value_heads"] * config["head_dim"])
        shapes.mlp()
    return shapes


def _hybrid(config):
    shapes, hidden, is_next = Shapes(config), config["hidden_size"], config["model_type"] == "qwen3_next"
    heads, interval = config["linear_num_value_heads"], config["full_attention_interval"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    widths = {"qkv": channels, "z": values, "b": heads, "a": heads}
    for layer in shapes.layers():
        if (layer + 1) % interval:
            for name, width in ({"qkvz": channels + values, "ba": 2 * heads} if is_next else widths).items():
                shapes.add(f"linear_attn.in_proj_{name}", width, hidden)
            shapes.add("linear_attn.conv1d", channels, 1, config["linear_conv_kernel_dim"])
            shapes.put("linear_attn.A_log", heads)
            shapes.put("linear_attn.dt_bias", heads)
            shapes.add("linear_attn.norm", config["linear_value_head_dim"])
            shapes.add("linear_attn.out_proj", hidden, values)
        else:
            shapes.attention(normed="qk")
            shapes.add("self_attn.q_proj", 2 * config["num_attention_heads"] * config["head_dim"], hidden)
        if "num_experts" not in config or layer in config.get("mlp_only_layers", ()):
            shapes.mlp()
            continue
        count, width = config["num_experts"], config["moe_intermediate_size"]
        shapes.add("mlp.gate", count, hidden)
        shapes.add("mlp.shared_expert_gate", 1, hidden)
        shapes.mlp("mlp.shared_expert", config["shared_expert_intermediate_size"])
        for expert in range(count * is_next):
            shapes.mlp(f"mlp.experts.{expert}", width)
        if not is_next:
            shapes.put("mlp.experts.gate_up_proj", count, 2 * width, hidden)
            shapes.put("mlp.experts.down_proj", count, hidden, width)
    return shapes


def _llama(config):
    shapes = Shapes(config)
    for _ in shapes.layers():
        shapes.attention()
        shapes.mlp()
    return shapes


_GEMMA4 = {
    **{"num_hidden_layers": 4, "layer_types": _WINDOW["layer_types"] * 2, "sliding_window": 8},
    **{"global_head_dim": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    **{"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 512},
    **{"final_logit_softcapping": 8.0, "tie_word_embeddings": True},
}
_LATENT = {
    **{"kv_lora_rank": 32, "q_lora_rank": 96, "qk_nope_head_dim": 24, "qk_rope_head_dim": 16},
    **{"v_head_dim": 8, "num_key_value_heads": 8},
    "rope_scaling": {**_YARN, "mscale": 1.0, "mscale_all_dim": 0.7},
}
_PHI3 = {
    **{name: size for name, size in _SIZES.items() if name != "head_dim"},
    **{"hidden_size": 128, "partial_rotary_factor": 0.75, "sliding_window": 20},
    "original_max_position_embeddings": 16,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
        "long_factor": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0],
    },
}
_GROWING = {**_YARN, "original_max_position_embeddings": 8, "factor": 64.0, "llama_4_scaling_beta": 0.3}
_HYBRID = {
    **{"full_attention_interval": 2, "linear_num_key_heads": 4, "linear_num_value_heads": 8},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 32, "linear_conv_kernel_dim": 4},
}
_SHARED_EXPERT = {
    **{"num_experts": 8, "num_experts_per_tok": 3},
    **{"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
}
_IMAGE_ROPE = {"rope_theta": 100.0, "mrope_section": [2, 1, 1], "mrope_interleaved": True}

# By model_type: the architecture, the fields, and the shapes of the tensors of such a config.
RECENT = {
    "gemma4_text": ("Gemma4ForCausalLM", _SIZES | _GEMMA4, _gemma4),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", _SIZES | _HYBRID, _hybrid),
    "qwen3_5_moe_text": (
        "Qwen3_5MoeForCausalLM",
        _SIZES
        | _HYBRID
        | _SHARED_EXPERT
        | {"rope_parameters": {**_YARN, **_IMAGE_ROPE, "partial_rotary_factor": 0.5}},
        _hybrid,
    ),
    "qwen3_next": (
        "Qwen3NextForCausalLM",
        _SIZES
        | _HYBRID
        | _SHARED_EXPERT
        | {"mlp_only_layers": [1], "norm_topk_prob": False}
        | {"linear_num_value_heads": 12, "linear_conv_kernel_dim": 3},
        _hybrid,
    ),
    "gpt_oss": (
        "GptOssForCausalLM",
        _SIZES
        | _WINDOW
        | {"num_local_experts": 8, "num_experts_per_tok": 2, "swiglu_limit": 1.5}
        | {"rope_scaling": {**_YARN, "truncate": False}},
        _gpt_oss,
    ),
    "deepseek_v3": ("DeepseekV3ForCausalLM", _SIZES | _GROUPED | _LATENT, _deepseek_v3),
    "glm4_moe": (
        "Glm4MoeForCausalLM",
        _SIZES | _GROUPED | {"n_group": 1, "topk_group": 1, "use_qk_norm": True, "attention_bias": True},
        _glm4_moe,
    ),
    "phi3": ("Phi3ForCausalLM", _PHI3, _phi3),
    "olmo3": ("Olmo3ForCausalLM", _SIZES | _WINDOW | {"rope_scaling": _YARN}, _olmo3),
    "smollm3": ("SmolLM3ForCausalLM", _SIZES | {"no_rope_layer_interval": 2, "rope_theta": 1e4}, _llama),
    "ministral3": (
        "Ministral3ForCausalLM",
        _SIZES | {"rope_parameters": {**_GROWING, "rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0}},
        _llama,
    ),
}
