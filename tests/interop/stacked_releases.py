"""The releases that stack their experts, with those that requant rounds but does not run."""

from families import VOCABULARY
from releases import DTYPE, FULL, NESTED, RELEASES, SIGLIP, SLIDING, Release, named

LLAMA_4 = Release(
    "llama4_text",
    DTYPE
    | {
        "head_dim": 16,
        "intermediate_size": 64,
        "intermediate_size_mlp": 160,
        "num_local_experts": 4,
        "num_experts_per_tok": 1,
        "interleave_moe_layer_step": 1,
        "attention_chunk_size": 32,
        "pad_token_id": 2,
    },
    named(
        "Llama4ForConditionalGeneration",
        model_type="llama4",
        **DTYPE,
        image_token_index=VOCABULARY - 1,
        tie_word_embeddings=False,
        vision_config={
            "model_type": "llama4_vision_model",
            **SIGLIP,
            "intermediate_size": 128,
            "projector_input_dim": 48,
            "projector_output_dim": 48,
            "vision_output_dim": 48,
        },
    ),
    NESTED,
)
STEP = Release(
    "step3p5",
    named("Step3p5ForCausalLM", **DTYPE)
    | {
        "num_hidden_layers": 3,
        "head_dim": 16,
        "num_attention_groups": 2,
        "layer_types": [FULL, SLIDING, FULL],
        "sliding_window": 20,
        "use_head_wise_attn_gate": True,
        "moe_layers_enum": "1,2",
        "moe_num_experts": 6,
        "moe_top_k": 2,
        "moe_intermediate_size": 64,
        "share_expert_dim": 64,
        "moe_router_activation": "sigmoid",
        "use_moe_router_bias": True,
        "need_fp32_gate": True,
        "norm_expert_weight": True,
    },
    named(
        "Step3p7ForConditionalGeneration",
        model_type="step3p7",
        **DTYPE,
        image_token_id=VOCABULARY - 1,
        vision_config=SIGLIP | {"mlp_ratio": 2.0, "max_position_embeddings": 16},
    ),
    NESTED,
)
STACKED = {"llama4": LLAMA_4, "step": STEP} | {
    name: RELEASES[name] for name in ("granite", "qwen3-vl-moe", "gpt-oss", "gemma4-moe")
}
