"""Small configs of the releases whose tensors requant knows, but which it cannot run."""

from families import COMMON
from releases import DTYPE, FULL, INDEXER, LINEAR, NESTED, SIGLIP, SLIDING, Release, named


def with_tower(architecture, model_type, **vision):
    return named(architecture, model_type=model_type, **DTYPE, vision_config=vision)


LLAMA_4 = with_tower(
    "Llama4ForConditionalGeneration",
    "llama4",
    **SIGLIP,
    projector_input_dim=48,
    projector_output_dim=48,
    vision_output_dim=48,
)
STEP = with_tower(
    "Step3p7ForConditionalGeneration",
    "step3p7",
    width=32,
    layers=2,
    heads=2,
    mlp_ratio=1.25,
    image_size=16,
    patch_size=4,
)
GLM = with_tower(
    "Glm5NextForConditionalGeneration",
    "glm5_next",
    depth=2,
    hidden_size=32,
    intermediate_size=40,
    num_heads=2,
    patch_size=4,
    out_hidden_size=COMMON["hidden_size"],
    projection_intermediate_size=56,
)

NOT_RUN = {
    # Every other layer is dense, as in Maverick.
    "llama4": Release("llama4_text", {}, LLAMA_4, NESTED).changed(
        num_hidden_layers=4,
        head_dim=32,
        intermediate_size=64,
        intermediate_size_mlp=80,
        interleave_moe_layer_step=2,
        num_local_experts=4,
        num_experts_per_tok=1,
        attention_chunk_size=20,
        no_rope_layers=[],
    ),
    "step3.7": Release("step3p5", {}, STEP, (*NESTED, "num_key_value_heads")).changed(
        num_hidden_layers=3,
        layer_types=[FULL, SLIDING, SLIDING],
        sliding_window=20,
        head_dim=32,
        num_attention_groups=2,
        attention_other_setting={"num_attention_heads": 8},
        moe_layers_enum="1,2",
        moe_num_experts=4,
        moe_top_k=2,
        moe_intermediate_size=64,
        share_expert_dim=48,
        rope_theta=[5e6, 1e4, 1e4],
    ),
    "glm-5.3-flash": Release("glm5_next_text", INDEXER, GLM, NESTED).changed(
        num_key_value_heads=COMMON["num_attention_heads"],
        layer_types=[LINEAR, "deepseek_sparse_attention"],
        mlp_layer_types=["dense", "sparse"],
        linear_attn_config={"num_heads": 4, "head_dim": 16, "short_conv_kernel_size": 4},
        index_kpool=4,
        q_lora_rank=64,
        kv_lora_rank=32,
        qk_nope_head_dim=24,
        qk_rope_head_dim=0,
        v_head_dim=40,
        n_routed_experts=4,
        n_shared_experts=1,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        pad_token_id=0,
    ),
}
