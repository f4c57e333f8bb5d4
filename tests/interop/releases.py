"""The configs of published releases, with smaller sizes and fewer layers and experts.

release_folders.py writes and loads them. Neither file needs llm-compressor, so tests/loaders can
import both.
"""

from dataclasses import dataclass, field, replace

from families import COMMON, GROUPS, TIED, V3, VOCABULARY, Variant, deepseek_yarn


@dataclass(frozen=True)
class Release(Variant):
    """`changed()` reaches the text model's settings. A release with a tower nests them."""

    outer: dict = field(default_factory=dict)  # What stands beside text_config.
    omitted: tuple = ()  # Keys that the text model's config leaves out.

    def config(self):
        text = {key: value for key, value in super().config().items() if key not in self.omitted}
        return self.outer | {"text_config": text} if self.outer else text


def named(architecture, **settings):
    return {"architectures": [architecture], **settings}


def text_config_of(config):
    return config.get("text_config", config)


# As transformers 5 spells it. A nested config has no tie_word_embeddings of its own.
DTYPE = {"dtype": "bfloat16"}
NESTED = ("torch_dtype", "tie_word_embeddings")
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
SIGLIP = {
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}

# As in the release, an expert's gate and up together are square.
GRANITE = Release("granitemoe", named("GraniteMoeForCausalLM", **TIED)).changed(
    intermediate_size=48,
    num_local_experts=12,
    num_experts_per_tok=3,
    attention_multiplier=0.0625,
    embedding_multiplier=12.0,
    residual_multiplier=0.22,
    logits_scaling=3.0,  # The release's 6 would flatten random logits.
    rope_theta=1.5e6,
    rope_scaling=None,
)
SMOLVLM = Release(
    "llama",
    named("VLlama3ForCausalLM", head_dim=16, rope_theta=100000, pad_token_id=2),
    named(
        "Idefics3ForConditionalGeneration",
        model_type="idefics3",
        image_token_id=VOCABULARY - 1,
        scale_factor=2,
        tie_word_embeddings=False,
        torch_dtype="bfloat16",
        vocab_size=VOCABULARY,
        vision_config={"model_type": "idefics3", **SIGLIP},
    ),
)


def qwen_tower(architecture, model_type, deepstack):
    vision = {
        "model_type": model_type,
        "deepstack_visual_indexes": deepstack,
        "depth": len(deepstack) + 1,
        "hidden_size": 32,
        "intermediate_size": 40,
        "num_heads": 2,
        "num_position_embeddings": 16,
        "out_hidden_size": COMMON["hidden_size"],
        "patch_size": 4,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
    }
    return named(
        architecture,
        model_type=model_type,
        image_token_id=VOCABULARY - 1,
        tie_word_embeddings=False,
        vision_config=vision,
    )


DELTA_NET = {
    "num_hidden_layers": 4,
    "full_attention_interval": 4,
    "head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "mlp_only_layers": [],
}
MROPE = {"rope_type": "default", "mrope_interleaved": True}
QWEN3_5 = DELTA_NET | {
    **DTYPE,
    "attn_output_gate": True,
    "layer_types": [LINEAR, LINEAR, LINEAR, FULL],
    "mamba_ssm_dtype": "float32",
    "rope_parameters": MROPE
    | {"mrope_section": [2, 1, 1], "rope_theta": 10000000, "partial_rotary_factor": 0.25},
}
QWEN_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
QWEN_SHARED = QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}
QWEN3_MOE = {"decoder_sparse_step": 1, "norm_topk_prob": True, "mlp_only_layers": []}
QWEN3_VL = DTYPE | {
    "num_hidden_layers": 3,
    "head_dim": 32,
    "rope_theta": 5000000,
    "rope_scaling": MROPE | {"mrope_section": [6, 5, 5]},
}

LATENT = V3.changed(moe_intermediate_size=64, q_lora_rank=64).settings
INDEXER = {"index_head_dim": 32, "index_n_heads": 4, "index_topk": 2048}
# GLM's values are as wide as its keys. Its releases have no scoring_func but in GLM-5.
GLM = {key: value for key, value in LATENT.items() if key not in ("rope_theta", "scoring_func")}
GLM |= DTYPE | {"v_head_dim": 40}
GLM_5 = Release("glm_moe_dsa", named("GlmMoeDsaForCausalLM", **GLM), omitted=("torch_dtype",))
KIMI_TOWER = named(
    "KimiK25ForConditionalGeneration",
    model_type="kimi_k25",
    **DTYPE,
    tie_word_embeddings=False,
    media_placeholder_token_id=163605,
    projection_hidden_size=32,
    # The release's keys, and then those that transformers reads in their place.
    vision_config={
        "init_pos_emb_height": 4,
        "init_pos_emb_width": 4,
        "init_pos_emb_time": 4,
        "merge_kernel_size": [2, 2],
        "mm_hidden_size": 32,
        "mm_projector_type": "patchmerger",
        "text_hidden_size": COMMON["hidden_size"],
        **{f"vt_{key}": value for key, value in SIGLIP.items() if "hidden" in key},
        "vt_intermediate_size": SIGLIP["intermediate_size"],
        "vt_num_attention_heads": SIGLIP["num_attention_heads"],
        **SIGLIP,
        "pos_emb_height": 4,
        "pos_emb_width": 4,
    },
)

GEMMA_4 = Release(
    "gemma4_text",
    DTYPE | TIED,
    named(
        "Gemma4ForConditionalGeneration",
        model_type="gemma4",
        **DTYPE,
        **TIED,
        audio_config=None,
        image_token_id=258880,
        vision_config={
            "model_type": "gemma4_vision",
            **SIGLIP,
            "head_dim": 16,
            "num_key_value_heads": 2,
            "pooling_kernel_size": 2,
            "position_embedding_size": 8,
            "standardize": True,
        },
    ),
    ("torch_dtype",),
).changed(
    num_hidden_layers=3,
    layer_types=[SLIDING, SLIDING, FULL],
    sliding_window=20,
    head_dim=16,
    global_head_dim=32,
    num_global_key_value_heads=1,
    attention_k_eq_v=True,
    enable_moe_block=False,
    final_logit_softcapping=3.0,  # Low enough to matter.
    hidden_activation="gelu_pytorch_tanh",
    hidden_size_per_layer_input=0,
    num_kv_shared_layers=0,
    use_bidirectional_attention="vision",
    use_double_wide_mlp=False,
    rope_parameters={
        FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    },
)

RELEASES = {
    "granite": GRANITE,
    "smolvlm": SMOLVLM,
    "qwen3.5": Release(
        "qwen3_5_text",
        QWEN3_5 | {"linear_num_value_heads": 6},
        qwen_tower("Qwen3_5ForConditionalGeneration", "qwen3_5", []),
        NESTED,
    ),
    "qwen3.5-moe": Release(
        "qwen3_5_moe_text",
        QWEN3_5 | QWEN_SHARED,
        qwen_tower("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", []),
        (*NESTED, "intermediate_size"),
    ),
    "qwen3-next": Release("qwen3_next", named("Qwen3NextForCausalLM", **DELTA_NET)).changed(
        **QWEN_SHARED, **QWEN3_MOE, partial_rotary_factor=0.25, rope_theta=1e7, rope_scaling=None
    ),
    "glm-5": GLM_5.changed(
        **INDEXER,
        num_hidden_layers=4,
        head_dim=24,  # The part without RoPE, as in the release.
        qk_head_dim=40,
        indexer_rope_interleave=True,
        indexer_types=["full", "full", "shared", "full"],
        index_skip_topk_offset=2,
        index_topk_freq=2,
        index_topk_pattern=None,
        mlp_layer_types=["dense", "sparse", "sparse", "sparse"],
        rope_interleave=True,
        rope_parameters={"rope_theta": 8000000, "rope_type": "default"},
        routed_scaling_factor=2.5,
        scoring_func="sigmoid",
    ),
    "deepseek-v3.2": Release("deepseek_v32", named("DeepseekV32ForCausalLM", **LATENT)).changed(
        **INDEXER, **GROUPS, routed_scaling_factor=2.5, rope_scaling=deepseek_yarn(40, 32, 1.0)
    ),
    "glm-4.7-flash": Release(
        "glm4_moe_lite", named("Glm4MoeLiteForCausalLM", **GLM), omitted=("torch_dtype",)
    ).changed(
        partial_rotary_factor=1.0, rope_theta=1e6, rope_scaling=None, routed_scaling_factor=1.8
    ),
    "kimi-k2.5": Release(
        "kimi_k2", named("DeepseekV3ForCausalLM", **LATENT, **DTYPE), KIMI_TOWER, ("torch_dtype",)
    ).changed(
        routed_scaling_factor=2.827,
        rope_theta=50000.0,
        rope_scaling=deepseek_yarn(64.0, 32.0, 1.0),
        max_position_embeddings=262144,
        num_nextn_predict_layers=0,
    ),
    "minimax-m2": Release(
        "minimax_m2", named("MiniMaxM2ForCausalLM", **DTYPE), omitted=("torch_dtype",)
    ).changed(
        intermediate_size=64,
        num_local_experts=12,
        num_experts_per_tok=3,
        head_dim=32,
        rotary_dim=16,
        rope_theta=5000000,
        attn_type_list=[1, 1],
        qk_norm_type="per_layer",
        scoring_func="sigmoid",
        shared_intermediate_size=0,
        use_qk_norm=True,
        use_routing_bias=True,
        use_mtp=True,  # The release says so, and has no such layer.
        num_mtp_modules=3,
    ),
    "qwen3-vl": Release(
        "qwen3_vl_text",
        QWEN3_VL,
        qwen_tower("Qwen3VLForConditionalGeneration", "qwen3_vl", [0, 1]),
        NESTED,
    ),
    "qwen3-vl-moe": Release(
        "qwen3_vl_moe_text",
        QWEN3_VL | QWEN_EXPERTS | QWEN3_MOE,
        qwen_tower("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe", [0, 1]),
        NESTED,
    ),
    # As in the release, an expert's down is square.
    "gpt-oss": Release("gpt_oss", named("GptOssForCausalLM"), omitted=("torch_dtype",)).changed(
        intermediate_size=96,
        num_local_experts=12,
        num_experts_per_tok=3,
        experts_per_token=3,
        attention_bias=True,
        head_dim=32,
        hidden_act="silu",
        layer_types=[SLIDING, FULL],
        sliding_window=20,
        max_position_embeddings=131072,
        rope_theta=150000,
        rope_scaling={
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "truncate": False,
        },
        swiglu_limit=7.0,
    ),
    # The defaults are 8 heads and 4 of keys, all 256 wide, and a window in five layers of six.
    "gemma3": Release(
        "gemma3_text",
        {
            "num_hidden_layers": 6,
            "sliding_window": 20,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        named(
            "Gemma3ForConditionalGeneration",
            model_type="gemma3",
            torch_dtype="bfloat16",
            image_token_index=262144,
            mm_tokens_per_image=4,
            vision_config={"model_type": "siglip_vision_model", **SIGLIP, "vision_use_head": False},
        ),
        (
            *NESTED,
            "num_attention_heads",
            "num_key_value_heads",
            "max_position_embeddings",
            "rms_norm_eps",
        ),
    ),
    "gemma3-text": Release(
        "gemma3_text", named("Gemma3ForCausalLM"), omitted=("tie_word_embeddings",)
    ).changed(
        num_hidden_layers=3,
        num_key_value_heads=1,
        head_dim=32,
        query_pre_attn_scalar=24,
        hidden_activation="gelu_pytorch_tanh",
        sliding_window=20,
        sliding_window_pattern=2,
        rope_theta=500000,
        rope_local_base_freq=5000,
        rope_scaling=None,
        attn_logit_softcapping=None,
        final_logit_softcapping=None,
    ),
    "gemma4": GEMMA_4,
    "gemma4-moe": GEMMA_4.changed(
        enable_moe_block=True, num_experts=12, top_k_experts=3, moe_intermediate_size=32
    ),
    "deepseek-v4": Release(
        "deepseek_v4", named("DeepseekV4ForCausalLM"), omitted=("intermediate_size",)
    ).changed(
        num_hidden_layers=4,
        compress_ratios=[0, 4, 128, 4, 0],  # The last is the MTP layer's.
        compress_rope_theta=160000,
        num_hash_layers=2,
        num_key_value_heads=1,
        head_dim=32,
        qk_rope_head_dim=8,
        q_lora_rank=64,
        o_groups=2,
        o_lora_rank=32,
        sliding_window=20,
        index_head_dim=16,
        index_n_heads=4,
        index_topk=512,
        hc_mult=4,
        hc_eps=1e-3,  # Large enough to matter, as the steps are few enough.
        hc_sinkhorn_iters=3,
        moe_intermediate_size=64,
        n_routed_experts=12,
        n_shared_experts=1,
        num_experts_per_tok=3,
        norm_topk_prob=True,
        routed_scaling_factor=1.5,
        scoring_func="sqrtsoftplus",
        topk_method="noaux_tc",
        swiglu_limit=1.5,
        max_position_embeddings=1048576,
        rope_theta=10000,
        rope_scaling={
            "type": "yarn",
            "factor": 16,
            "original_max_position_embeddings": 65536,
            "beta_fast": 32,
            "beta_slow": 1,
        },
    ),
}


def tied(release):
    return replace(release.changed(**TIED), outer=release.outer | TIED, omitted=("torch_dtype",))


def without(release, *keys):
    return replace(release, omitted=release.omitted + keys)


RELEASE_VARIANTS = RELEASES | {
    # The smaller releases of these families are tied.
    "qwen3.5-tied": without(tied(RELEASES["qwen3.5"]), "layer_types").changed(
        num_hidden_layers=3, full_attention_interval=2
    ),
    "qwen3-vl-tied": tied(RELEASES["qwen3-vl"]),
    "glm-5-periodic": without(RELEASES["glm-5"], "indexer_types", "mlp_layer_types").changed(
        index_skip_topk_offset=1, index_topk_freq=3
    ),
    "gpt-oss-clamped": RELEASES["gpt-oss"].changed(swiglu_limit=2.0, swiglu_alpha=1.5),
    "gemma3-capped": RELEASES["gemma3-text"].changed(
        final_logit_softcapping=3.0, rope_scaling={"rope_type": "linear", "factor": 8.0}
    ),
    "gemma4-own-values": GEMMA_4.changed(attention_k_eq_v=False),
    "gemma4-defaults": without(GEMMA_4, "layer_types", "hidden_activation"),
}
