"""The sizes in some releases' configs, and the tensors and bytes that their files hold in all."""

from dataclasses import dataclass

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class Published:
    config: dict
    experts: int
    tensors: int
    bytes: int

    def with_experts(self, count):
        """Every family here reads this key."""
        if "text_config" in self.config:
            text = self.config["text_config"] | {"num_experts": count}
            return self.config | {"text_config": text}
        return self.config | {"num_experts": count}


def sizes(depth, hidden, heads, vocabulary, expert_width, **others):
    return {
        "num_hidden_layers": depth,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "vocab_size": vocabulary,
        "moe_intermediate_size": expert_width,
        "num_experts_per_tok": 4,
        **others,
    }


def latent(q_rank, plain, values, mlp, **others):
    return {
        "q_lora_rank": q_rank,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": plain,
        "qk_rope_head_dim": 64,
        "v_head_dim": values,
        "intermediate_size": mlp,
        "n_shared_experts": 1,
        "num_nextn_predict_layers": 1,
    } | others


def indexer(heads):
    return {"index_n_heads": heads, "index_head_dim": 128, "index_topk": 2048}


def plain(model_type, *parts, **others):
    return {"model_type": model_type, **{k: v for part in parts for k, v in part.items()}, **others}


def nested(model_type, vision, *parts, **others):
    text = plain(None, *parts, **others)
    return {"model_type": model_type, "vision_config": vision, "text_config": text}


def delta_net(value_heads, kv_heads):
    return {
        "num_key_value_heads": kv_heads,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "shared_expert_intermediate_size": 512,
    }


KIMI_INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32},
        }
    },
    "ignore": ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"],
}
# The release names each of these modules in full, and without "language_model".
GLM_FLOATS = ["kv_b_proj", "indexer"]
GLM_FLOATS += [f"model.layers.{layer}.self_attn" for layer in range(45) if layer % 4 != 3]

PUBLISHED = {
    "Qwen3.5-27B": Published(
        nested(
            "qwen3_5",
            {"out_hidden_size": 5120},
            sizes(64, 5120, 24, 248320, 0, intermediate_size=17408, mtp_num_hidden_layers=1),
            delta_net(48, 4),
        ),
        0,
        1199,
        55_562_872_800,
    ),
    "Qwen3.5-35B-A3B": Published(
        nested(
            "qwen3_5_moe",
            {"out_hidden_size": 2048},
            sizes(40, 2048, 16, 248320, 512, mtp_num_hidden_layers=1),
            delta_net(32, 2),
        ),
        256,
        1811,
        71_903_655_008,
    ),
    "Qwen3-Next-80B-A3B": Published(
        plain("qwen3_next", sizes(48, 2048, 16, 151936, 512), delta_net(32, 2)),
        512,
        75944,
        162_649_725_440,
    ),
    "GLM-5.2": Published(
        plain(
            "glm_moe_dsa",
            sizes(78, 6144, 64, 154880, 2048, index_skip_topk_offset=3, index_topk_freq=4),
            latent(2048, 192, 256, 12288),
            indexer(32),
        ),
        256,
        59585,
        1_506_659_919_872,
    ),
    "GLM-4.7-Flash": Published(
        plain("glm4_moe_lite", sizes(47, 2048, 20, 154880, 1536), latent(768, 192, 256, 10240)),
        64,
        9703,
        62_442_983_168,
    ),
    "GLM-5.3-Flash": Published(
        nested(
            "glm5_next",
            {"out_hidden_size": 4096},
            sizes(45, 4096, 64, 154880, 2048, index_kpool=4),
            latent(1536, 256, 256, 12288, qk_rope_head_dim=0),
            indexer(32),
            quantization_config=FP8 | {"modules_to_not_convert": GLM_FLOATS},
        ),
        288,
        76108,
        328_326_771_576,
    ),
    "DeepSeek-V3.2": Published(
        plain(
            "deepseek_v32",
            sizes(61, 7168, 128, 129280, 2048, quantization_config=FP8),
            latent(1536, 128, 128, 18432),
            indexer(64),
        ),
        256,
        92425,
        689_471_107_200,
    ),
    "DeepSeek-V4-Flash": Published(
        plain(
            "deepseek_v4",
            sizes(43, 4096, 64, 129280, 2048, quantization_config=FP8, num_experts_per_tok=6),
            indexer(64),
            expert_dtype="fp4",
            head_dim=512,
            qk_rope_head_dim=64,
            q_lora_rank=1024,
            o_groups=8,
            o_lora_rank=1024,
            num_hash_layers=3,
            num_nextn_predict_layers=1,
            compress_ratios=[0, 0, *[4, 128] * 20, 4, 0],
        ),
        256,
        69187,
        159_609_485_896,
    ),
    "Kimi-K2.5": Published(
        nested(
            "kimi_k25",
            {"vt_hidden_size": 1152},
            sizes(61, 7168, 64, 163840, 2048, quantization_config=KIMI_INT4),
            latent(1536, 128, 128, 18432, first_k_dense_replace=1, num_nextn_predict_layers=0),
        ),
        384,
        208550,
        595_148_192_736,
    ),
    "MiniMax-M2.7": Published(
        plain(
            "minimax_m2",
            sizes(62, 3072, 48, 200064, 1536, intermediate_size=1536, num_key_value_heads=8),
            quantization_config=FP8,
        ),
        256,
        96103,
        230_121_630_720,
    ),
    "gpt-oss-120b": Published(
        plain(
            "gpt_oss",
            sizes(36, 2880, 64, 201088, 2880, intermediate_size=2880, num_key_value_heads=8),
            quantization_config={"quant_method": "mxfp4"},
        ),
        128,
        687,
        65_248_815_744,
    ),
    "Step-3.5-Flash": Published(
        plain(
            "step3p5",
            sizes(45, 4096, 64, 128896, 1280, intermediate_size=11264, share_expert_dim=1280),
            head_dim=128,
            num_attention_groups=8,
            attention_other_setting={"num_attention_heads": 96},
            layer_types=[FULL, SLIDING, SLIDING, SLIDING] * 12,
            moe_layers_enum=",".join(map(str, range(3, 45))),
            num_nextn_predict_layers=3,
        ),
        288,
        804,
        398_768_626_944,
    ),
}
