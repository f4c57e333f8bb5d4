"""The configs and tensor lists of DeepSeek-R1 and QwQ-32B, at any depth and width."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

Config = dict[str, Any]

BLOCK = 128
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
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "quantization_config": BLOCK_FP8,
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
ITEM_BYTES = {"F32": 4, "BF16": 2, "F8_E4M3": 1}


@dataclass(frozen=True)
class Entry:
    """A tensor as a safetensors header describes it."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


def entries_of(config: Config) -> list[Entry]:
    """Every weight of the model; `with_scales` adds the scales of those in FP8."""
    family = {"deepseek_v3": deepseek_layers, "qwen2": qwen2_layers}[config["model_type"]]
    vocabulary, hidden = config["vocab_size"], config["hidden_size"]
    return [
        bf16("model.embed_tokens", vocabulary, hidden),
        *family(config),
        bf16("model.norm", hidden),
        bf16("lm_head", vocabulary, hidden),
    ]


def with_scales(entries: list[Entry]) -> Iterator[Entry]:
    for entry in entries:
        yield entry
        if entry.dtype == "F8_E4M3":
            grid = tuple(math.ceil(length / BLOCK) for length in entry.shape)
            yield Entry(f"{entry.name}_scale_inv", "F32", grid)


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


def qwen2_layers(config: Config) -> Iterator[Entry]:
    hidden = config["hidden_size"]
    kv_rows = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    for number in range(config["num_hidden_layers"]):
        layer = f"model.layers.{number}"
        yield from norms(layer, hidden)
        for name, rows in ("q_proj", hidden), ("k_proj", kv_rows), ("v_proj", kv_rows):
            yield bf16(f"{layer}.self_attn.{name}", rows, hidden)
            yield Entry(f"{layer}.self_attn.{name}.bias", "BF16", (rows,))
        yield bf16(f"{layer}.self_attn.o_proj", hidden, hidden)
        yield from mlp(f"{layer}.mlp", "BF16", hidden, config["intermediate_size"])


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
