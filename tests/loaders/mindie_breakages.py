"""Ways in which folders go wrong for MindIE. Each edits a good folder in place."""

import shutil

import torch

from breakages import (
    ATTENTION,
    Breakage,
    drop_scale,
    forget_bias,
    forget_input_offset,
    replace_layer,
    swap_dtype,
    unlist_layer,
)
from folders import CONFIG, DESCRIPTION, edited_json, edited_tensors
from mindie_cases import Case
from simulation import dequantize


def without_key(key):
    def edit(folder):
        with edited_json(folder, CONFIG) as config:
            del config[key]

    edit.__name__ = f"without_{key}"
    return edit


def misstate_scheme(folder):
    with edited_json(folder, CONFIG) as config:
        config["quantize"] = "w8a8"


def float_latent_pair(folder):
    def to_float(parts):
        return {"weight": dequantize(parts).bfloat16()}

    for name in ("q_a_proj", "kv_a_proj_with_mqa"):
        replace_layer(folder, f"{ATTENTION}.{name}", "FLOAT", to_float)


def vary_input_scale(folder):
    """Of one part of a fused layer, with a deq_scale that follows from it."""
    with edited_tensors(folder) as tensors:
        for part in ("input_scale", "deq_scale"):
            tensors[f"{ATTENTION}.k_proj.{part}"] *= 2


def fuse_experts(folder):
    """As transformers 5 can save them."""
    with edited_tensors(folder) as tensors:
        for experts in {name.split(".experts.")[0] for name in tensors if ".experts." in name}:
            gate, up, down = (
                torch.stack([tensors.pop(f"{experts}.experts.{n}.{part}.weight") for n in range(4)])
                for part in ("gate_proj", "up_proj", "down_proj")
            )
            tensors[f"{experts}.experts.gate_up_proj"] = torch.cat([gate, up], 1)
            tensors[f"{experts}.experts.down_proj"] = down


def add_stray_shard(folder):
    (shard,) = folder.glob("*.safetensors")
    shutil.copy(shard, folder / "old.safetensors")


def add_legacy_description(folder):
    (description,) = folder.glob(DESCRIPTION)
    shutil.copy(description, folder / "quant_model_description_w8a8_dynamic.json")


def let_anyone_write(folder):
    folder.chmod(0o777)


LLAMA, QWEN = Case("llama", "w8a8"), Case("qwen2", "w8a8")
STATIC, QWEN_STATIC = Case("llama", "all-static"), Case("qwen2", "all-static")
LATENT, LATENT_STATIC = Case("deepseek-v3", "w8a8"), Case("deepseek-v3", "static-moe")
QWEN_MOE = Case("qwen3-moe", "w8a8")
BREAKAGES = [
    Breakage(LLAMA, drop_scale, "k_proj.*scale", "k_proj.weight_scale does not exist"),
    Breakage(QWEN, drop_scale, "k_proj.*scale", "weight_scale"),
    Breakage(QWEN, unlist_layer, "does not list .*o_proj", "o_proj"),
    Breakage(LLAMA, misstate_scheme, 'set "quantize"', "deq_scale does not exist"),
    Breakage(LLAMA, add_stray_shard, "old.safetensors", "routing weight key error"),
    Breakage(QWEN, add_legacy_description, "quant_model_description", "escription"),
    Breakage(LLAMA, let_anyone_write, "chmod", "PermissionError"),
    Breakage(STATIC, vary_input_scale, "input_scale", "input_scale"),
    Breakage(STATIC, forget_input_offset, "quant_bias", None),
    Breakage(QWEN_STATIC, forget_bias, "quant_bias", None),
    Breakage(QWEN_STATIC, swap_dtype, "deq_scale is F32", None),
    Breakage(LLAMA, without_key("torch_dtype"), "torch_dtype", "torch_dtype"),
    Breakage(QWEN, without_key("transformers_version"), "transformers_version", "KeyError"),
    Breakage(QWEN_MOE, without_key("attn_quantize"), "attn_quantize", "deq_scale does not exist"),
    Breakage(QWEN_MOE, without_key("quantize"), '"quantize"', "NoneType"),
    Breakage(Case("qwen3-moe", "float"), fuse_experts, "experts", "experts.0.* does not exist"),
    Breakage(Case("glm", "float"), without_key("rope_scaling"), "rope_scaling", "rope_scaling"),
    Breakage(LATENT, without_key("rope_scaling"), "rope_scaling", "rope_scaling"),
    Breakage(LATENT, without_key("topk_method"), "topk_method", "topk_method"),
    Breakage(LATENT, float_latent_pair, "q_a_proj", "no attribute 'weight_scale'"),
    Breakage(LATENT_STATIC, float_latent_pair, "q_a_proj", "no attribute 'quant_bias'"),
    Breakage(Case("deepseek-v3-mtp", "w8a8"), without_key("mtp_quantize"), "mtp_quantize", "quant"),
]
