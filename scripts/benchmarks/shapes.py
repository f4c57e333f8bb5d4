"""The configs and tensor lists of released models, at any size. Towers are left out."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

Config = dict[str, Any]

BLOCK = 128
GROUP = 32  # Of 4-bit codes.
BLOCK_FP8: Config = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [BLOCK, BLOCK],
}
R1: Config = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "torch_dtype": "bfloat16",
    "tie_word_embeddings": False,
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "quantization_config": BLOCK_FP8,
}
ERNIE: Config = {
    "architectures": ["Ernie4_5_MoeForCausalLM"],
    "model_type": "ernie4_5_moe",
    "torch_dtype": "bfloat16",
    "tie_word_embeddings": True,
    "vocab_size": 103424,
    "hidden_size": 2560,
    "intermediate_size": 12288,
    "moe_intermediate_size": 1536,
    "num_hidden_layers": 28,
    "num_nextn_predict_layers": 1,
    "moe_layer_start_index": 1,
    "moe_layer_end_index": 27,
    "moe_num_experts": 64,
    "moe_num_shared_experts": 2,
    "moe_k": 6,
    "num_attention_heads": 20,
    "num_key_value_heads": 4,
}
QWQ: Config = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "torch_dtype": "bfloat16",
    "tie_word_embeddings": False,
    "vocab_size": 152064,
    "hidden_size": 5120,
    "intermediate_size": 27648,
    "num_hidden_layers": 64,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
}
PACKED_INT4: Config = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP},
        }
    },
    "ignore": [
        "lm_head",
        "re:.*self_attn.*",
        "re:.*shared_experts.*",
        r"re:.*mlp\.(gate|up|down)_proj",
    ],
}
KIMI: Config = R1 | {
    "model_type": "kimi_k2",
    "vocab_size": 163840,
    "num_nextn_predict_layers": 0,
    "first_k_dense_replace": 1,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
    "num_attention_heads": 64,
    "quantization_config": PACKED_INT4,
}
# With the layers that have no compressor.
V4: Config = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "torch_dtype": "bfloat16",
    "tie_word_embeddings": False,
    "vocab_size": 129280,
    "hidden_size": 4096,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 43,
    "n_routed_experts": 256,
    "num_attention_heads": 64,
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "expert_dtype": "fp4",
    "quantization_config": BLOCK_FP8 | {"scale_fmt": "ue8m0"},
}
QWEN3_VL: Config = {
    "model_type": "qwen3_vl_moe_text",
    "torch_dtype": "bfloat16",
    "tie_word_embeddings": False,
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_experts": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}
GPT_OSS: Config = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "tie_word_embeddings": False,
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_local_experts": 128,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "quantization_config": {"quant_method": "mxfp4"},
}
# The second line has the encodings that `with_scales` turns into several tensors.
ITEM_BITS = {"F32": 32, "I32": 32, "BF16": 16, "F8_E4M3": 8, "F8_E8M0": 8, "I8": 8, "U8": 8}
ITEM_BITS |= {"packed INT4": 4, "V4 FP4": 4, "V4 FP8": 8, "MXFP4": 4}


@dataclass(frozen=True)
class Entry:
    """A tensor as a safetensors header describes it."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    data: bytes = b""  # Where zeros or random bytes will not do.

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ITEM_BITS[self.dtype] // 8


def entries_of(config: Config) -> list[Entry]:
    """Every weight of the model; `with_scales` adds the scales of those that are quantized."""
    layers = {
        "deepseek_v3": deepseek_layers,
        "kimi_k2": kimi_layers,
        "deepseek_v4": v4_layers,
        "ernie4_5_moe": ernie_layers,
        "qwen2": qwen2_layers,
        "qwen3_vl_moe_text": qwen3_vl_layers,
        "gpt_oss": gpt_oss_layers,
    }[config["model_type"]]
    vocabulary, hidden = config["vocab_size"], config["hidden_size"]
    embedding, norm, head = (
        ("embed", "norm", "head")
        if layers is v4_layers
        else ("model.embed_tokens", "model.norm", "lm_head")
    )
    return [
        bf16(embedding, vocabulary, hidden),
        *layers(config),
        bf16(norm, hidden),
        *([] if config["tie_word_embeddings"] else [bf16(head, vocabulary, hidden)]),
    ]


def with_scales(entries: list[Entry]) -> Iterator[Entry]:
    for entry in entries:
        name, (*rows, columns) = entry.name, entry.shape
        grid = tuple(math.ceil(length / BLOCK) for length in entry.shape)
        groups = (*rows, columns // GROUP)
        if entry.dtype == "F8_E4M3":
            yield entry
            yield Entry(f"{name}_scale_inv", "F32", grid)
        elif entry.dtype == "packed INT4":
            yield Entry(f"{name}_packed", "I32", (*rows, columns // 8))
            yield Entry(f"{name}_scale", "BF16", groups)
            yield Entry(f"{name}_shape", "I32", (2,), struct.pack("<2i", *entry.shape))
        elif entry.dtype == "V4 FP8":
            yield replace(entry, dtype="F8_E4M3")
            yield Entry(name.replace(".weight", ".scale"), "F8_E8M0", grid)
        elif entry.dtype == "V4 FP4":
            yield Entry(name, "I8", (*rows, columns // 2))
            yield Entry(name.replace(".weight", ".scale"), "F8_E8M0", groups)
        elif entry.dtype == "MXFP4":
            yield Entry(f"{name}_blocks", "U8", (*groups, GROUP // 2))
            yield Entry(f"{name}_scales", "U8", groups)
        else:
            yield entry


def bf16(module: str, *shape: int) -> Entry:
    return Entry(f"{module}.weight", "BF16", shape)


def fp8(module: str, *shape: int) -> Entry:
    return Entry(f"{module}.weight", "F8_E4M3", shape)


def norms(layer: str, hidden: int) -> Iterator[Entry]:
    yield bf16(f"{layer}.input_layernorm", hidden)
    yield bf16(f"{layer}.post_attention_layernorm", hidden)


def mlp(module: str, dtype: str, hidden: int, width: int) -> Iterator[Entry]:
    yield Entry(f"{module}.gate_proj.weight", dtype, (width, hidden))
    yield Entry(f"{module}.up_proj.weight", dtype, (width, hidden))
    yield Entry(f"{module}.down_proj.weight", dtype, (hidden, width))


def attention(module: str, config: Config, has_biases: bool) -> Iterator[Entry]:
    hidden = config["hidden_size"]
    kv_rows = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    for name, rows in ("q_proj", hidden), ("k_proj", kv_rows), ("v_proj", kv_rows):
        yield bf16(f"{module}.{name}", rows, hidden)
        if has_biases:
            yield Entry(f"{module}.{name}.bias", "BF16", (rows,))
    yield bf16(f"{module}.o_proj", hidden, hidden)


def dense_layer(layer: str, config: Config, has_biases: bool) -> Iterator[Entry]:
    yield from norms(layer, config["hidden_size"])
    yield from attention(f"{layer}.self_attn", config, has_biases)
    yield from mlp(f"{layer}.mlp", "BF16", config["hidden_size"], config["intermediate_size"])


def qwen2_layers(config: Config) -> Iterator[Entry]:
    for number in range(config["num_hidden_layers"]):
        yield from dense_layer(f"model.layers.{number}", config, has_biases=True)


def ernie_layers(config: Config) -> Iterator[Entry]:
    hidden = config["hidden_size"]
    for number in range(config["num_hidden_layers"]):
        layer = f"model.layers.{number}"
        if number < config["moe_layer_start_index"]:
            yield from dense_layer(layer, config, has_biases=False)
        else:
            yield from norms(layer, hidden)
            yield from attention(f"{layer}.self_attn", config, has_biases=False)
            yield from ernie_experts(f"{layer}.mlp", config)
    yield from dense_layer("model.mtp_block.0", config, has_biases=False)
    yield bf16("model.mtp_emb_norm.0", hidden)
    yield bf16("model.mtp_hidden_norm.0", hidden)
    yield bf16("model.mtp_linear_proj.0", hidden, 2 * hidden)


def ernie_experts(module: str, config: Config) -> Iterator[Entry]:
    hidden, width = config["hidden_size"], config["moe_intermediate_size"]
    count, shared = config["moe_num_experts"], config["moe_num_shared_experts"]
    yield Entry(f"{module}.gate.weight", "F32", (count, hidden))
    yield Entry(f"{module}.moe_statics.e_score_correction_bias", "F32", (1, count))
    yield from mlp(f"{module}.shared_experts", "BF16", hidden, width * shared)
    for number in range(count):
        yield from mlp(f"{module}.experts.{number}", "BF16", hidden, width)


def deepseek_layers(config: Config) -> Iterator[Entry]:
    hidden = config["hidden_size"]
    for number in range(config["num_hidden_layers"] + config["num_nextn_predict_layers"]):
        layer = f"model.layers.{number}"
        yield from norms(layer, hidden)
        yield from latent_attention(f"{layer}.self_attn", config)
        if number < config["first_k_dense_replace"]:
            yield from mlp(f"{layer}.mlp", "F8_E4M3", hidden, config["intermediate_size"])
        else:
            yield from experts(f"{layer}.mlp", config)
        if number >= config["num_hidden_layers"]:
            yield from next_token_head(layer, config)


def latent_attention(module: str, config: Config) -> Iterator[Entry]:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    nope, rope, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    yield fp8(f"{module}.q_a_proj", q_rank, hidden)
    yield bf16(f"{module}.q_a_layernorm", q_rank)
    yield fp8(f"{module}.q_b_proj", heads * (nope + rope), q_rank)
    yield fp8(f"{module}.kv_a_proj_with_mqa", kv_rank + rope, hidden)
    yield bf16(f"{module}.kv_a_layernorm", kv_rank)
    yield fp8(f"{module}.kv_b_proj", heads * (nope + value), kv_rank)
    yield fp8(f"{module}.o_proj", hidden, heads * value)


def experts(module: str, config: Config) -> Iterator[Entry]:
    hidden, width = config["hidden_size"], config["moe_intermediate_size"]
    count = config["n_routed_experts"]
    yield bf16(f"{module}.gate", count, hidden)
    yield Entry(f"{module}.gate.e_score_correction_bias", "F32", (count,))
    shared_width = width * config["n_shared_experts"]
    yield from mlp(f"{module}.shared_experts", "F8_E4M3", hidden, shared_width)
    for number in range(count):
        yield from mlp(f"{module}.experts.{number}", "F8_E4M3", hidden, width)


def next_token_head(layer: str, config: Config) -> Iterator[Entry]:
    vocabulary, hidden = config["vocab_size"], config["hidden_size"]
    yield bf16(f"{layer}.embed_tokens", vocabulary, hidden)
    yield bf16(f"{layer}.enorm", hidden)
    yield bf16(f"{layer}.hnorm", hidden)
    yield bf16(f"{layer}.eh_proj", hidden, 2 * hidden)
    yield bf16(f"{layer}.shared_head.norm", hidden)
    yield bf16(f"{layer}.shared_head.head", vocabulary, hidden)


def kimi_layers(config: Config) -> Iterator[Entry]:
    for entry in deepseek_layers(config):
        dtype = "packed INT4" if ".experts." in entry.name else "BF16"
        yield replace(entry, dtype=dtype) if entry.dtype == "F8_E4M3" else entry


def v4_layers(config: Config) -> Iterator[Entry]:
    """Only the matrices."""
    hidden, width, count = (
        config["hidden_size"],
        config["moe_intermediate_size"],
        config["n_routed_experts"],
    )
    heads, groups = config["num_attention_heads"] * config["head_dim"], config["o_groups"]
    attention_shapes = {
        "wq_a": (config["q_lora_rank"], hidden),
        "wq_b": (heads, config["q_lora_rank"]),
        "wkv": (config["head_dim"], hidden),
        "wo_a": (groups * config["o_lora_rank"], heads // groups),
        "wo_b": (hidden, groups * config["o_lora_rank"]),
    }
    mlps = {"shared_experts": "V4 FP8"} | {f"experts.{n}": "V4 FP4" for n in range(count)}
    for number in range(config["num_hidden_layers"]):
        layer = f"layers.{number}"
        for name, shape in attention_shapes.items():
            yield Entry(f"{layer}.attn.{name}.weight", "V4 FP8", shape)
        yield bf16(f"{layer}.ffn.gate", count, hidden)
        for module, dtype in mlps.items():
            for name, shape in (
                ("w1", (width, hidden)),
                ("w2", (hidden, width)),
                ("w3", (width, hidden)),
            ):
                yield Entry(f"{layer}.ffn.{module}.{name}.weight", dtype, shape)


def qwen3_vl_layers(config: Config) -> Iterator[Entry]:
    hidden, width, count = (
        config["hidden_size"],
        config["moe_intermediate_size"],
        config["num_experts"],
    )
    for number in range(config["num_hidden_layers"]):
        layer = f"model.layers.{number}"
        yield from attention(f"{layer}.self_attn", config, has_biases=False)
        yield bf16(f"{layer}.mlp.gate", count, hidden)
        yield Entry(f"{layer}.mlp.experts.gate_up_proj", "BF16", (count, hidden, 2 * width))
        yield Entry(f"{layer}.mlp.experts.down_proj", "BF16", (count, width, hidden))


def gpt_oss_layers(config: Config) -> Iterator[Entry]:
    hidden, width, count = (
        config["hidden_size"],
        config["intermediate_size"],
        config["num_local_experts"],
    )
    for number in range(config["num_hidden_layers"]):
        layer = f"model.layers.{number}"
        yield from attention(f"{layer}.self_attn", config, has_biases=True)
        yield bf16(f"{layer}.mlp.router", count, hidden)
        for name, rows, columns in (
            ("gate_up_proj", 2 * width, hidden),
            ("down_proj", hidden, width),
        ):
            yield Entry(f"{layer}.mlp.experts.{name}", "MXFP4", (count, rows, columns))
            yield Entry(f"{layer}.mlp.experts.{name}_bias", "BF16", (count, rows))
