"""The text decoders of Qwen3.5 and 3.6: Qwen3-Next's layers, with a dense MLP or with experts in each."""

from dataclasses import replace

from pagejax.models.config import DecoderConfig, Fields
from pagejax.models.families.qwen3_next import QWEN3_NEXT, hybrid_decoder, with_shared_expert
from pagejax.models.families.shared import text_fields


def describe(fields: Fields) -> DecoderConfig:
    defaults = {"vocab_size": 248320, "intermediate_size": 12288, "num_key_value_heads": 4}
    return hybrid_decoder(text_fields(fields, tied=False).with_defaults(**defaults))


def describe_with_experts(fields: Fields) -> DecoderConfig:
    fields = text_fields(fields, tied=False).with_defaults(
        vocab_size=248320,
        hidden_size=2048,
        num_hidden_layers=40,
        num_key_value_heads=2,
        num_experts=256,
        num_experts_per_tok=8,
    )
    # transformers reads none of these here, and no layer has a dense MLP.
    fields = fields.with_values(
        intermediate_size=1, norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=[]
    )
    return with_shared_expert(hybrid_decoder(fields), fields)


_NAMES = replace(
    QWEN3_NEXT.tensor_names, joined=(".linear_attn.in_proj_qkv", ".conv1d", ".experts.gate_up_proj")
)
QWEN3_5 = tuple(
    replace(
        QWEN3_NEXT, architecture=architecture, model_type=model_type, describe=reader, tensor_names=_NAMES
    )
    for architecture, model_type, reader in (
        ("Qwen3_5ForCausalLM", "qwen3_5_text", describe),
        ("Qwen3_5ForConditionalGeneration", "qwen3_5", describe),
        ("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", describe_with_experts),
        ("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", describe_with_experts),
    )
)
