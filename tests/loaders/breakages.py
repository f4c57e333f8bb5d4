"""Ways in which quantized folders go wrong. Each edits a good folder in place."""

import json
import shutil
from collections.abc import Callable
from typing import NamedTuple

import torch

from cases import Case
from folders import (
    CONFIG,
    DESCRIPTION,
    MANIFEST,
    edited_json,
    edited_tensors,
    parts_of,
    read_tensors,
)
from simulation import dequantize, int8_layers

ATTENTION = "model.layers.0.self_attn"
K_PROJ, O_PROJ, KV_B_PROJ = (f"{ATTENTION}.{name}_proj" for name in ("k", "o", "kv_b"))


def describe(folder, module, parts, kind):
    """Brings the description, if there is one, in line with a layer's new parts."""
    if any(folder.glob(DESCRIPTION)):
        with edited_json(folder, DESCRIPTION) as description:
            for part in parts_of(description, module):
                del description[f"{module}.{part}"]
            description |= {f"{module}.{p}": "FLOAT" if p == "bias" else kind for p in parts}


def replace_layer(folder, module, kind, change):
    with edited_tensors(folder) as tensors:
        parts = change({p: tensors.pop(f"{module}.{p}") for p in parts_of(tensors, module)})
        tensors |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
    describe(folder, module, parts, kind)


def edit_ignore(folder, change):
    with edited_json(folder, CONFIG) as config:
        if "quantization_config" in config:
            config["quantization_config"]["ignore"] = change(
                config["quantization_config"]["ignore"]
            )


def split_group(folder):
    def to_float(parts):
        return {"weight": dequantize(parts).bfloat16(), "bias": parts["bias"]}

    replace_layer(folder, K_PROJ, "FLOAT", to_float)
    edit_ignore(folder, lambda entries: [*entries, K_PROJ])


def unlist_layer(folder):
    describe(folder, O_PROJ, [], None)


def flatten_scale(folder):
    with edited_tensors(folder) as tensors:
        tensors[f"{O_PROJ}.weight_scale"] = tensors[f"{O_PROJ}.weight_scale"].flatten()


def drop_scale(folder):
    """Of one part of a fused layer, whose parameter the other parts still fill."""
    with edited_tensors(folder) as tensors:
        del tensors[f"{K_PROJ}.weight_scale"]


def add_stale_index(folder):
    index = {"metadata": {}, "weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def forget_input_offset(folder):
    """quant_bias without its term for the zero point."""
    with edited_tensors(folder) as tensors:
        for parts in int8_layers(tensors).values():
            parts["quant_bias"] += parts["input_offset"].int() * parts["weight"].sum(1).int()


def forget_bias(folder):
    """quant_bias with nothing but its term for the zero point."""
    with edited_tensors(folder) as tensors:
        for parts in int8_layers(tensors).values():
            parts["quant_bias"][:] = -parts["input_offset"].int() * parts["weight"].sum(1)


def swap_dtype(folder):
    with edited_json(folder, CONFIG) as config:
        other = "float16" if config["torch_dtype"] == "bfloat16" else "bfloat16"
        config |= {key: other for key in ("dtype", "torch_dtype") if key in config}


def quantize_kv_b_proj(folder):
    def to_int8(parts):
        scale = parts["weight"].float().abs().amax(1, keepdim=True) / 127
        codes = (parts["weight"] / scale).round().to(torch.int8)
        return {"weight": codes, "weight_scale": scale, "weight_offset": scale * 0}

    replace_layer(folder, KV_B_PROJ, "W8A8_DYNAMIC", to_int8)


def unignore_router(folder):
    edit_ignore(folder, lambda entries: [entry for entry in entries if "gate" not in entry])


def make_ascend_experts_static(folder):
    def to_static(parts):
        return parts | {
            "input_scale": torch.tensor([0.125]),
            "input_offset": torch.zeros(1),
            "deq_scale": parts["weight_scale"].flatten() * 0.125,
            "quant_bias": torch.zeros(len(parts["weight"]), dtype=torch.int32),
        }

    for module in int8_layers(read_tensors(folder)):
        if ".experts." in module:
            replace_layer(folder, module, "W8A8", to_static)


def make_all_static(folder):
    with edited_tensors(folder) as tensors:
        tensors |= {f"{name}.input_scale": torch.tensor([0.125]) for name in int8_layers(tensors)}
    with edited_json(folder, CONFIG) as config:
        for group in config["quantization_config"]["config_groups"].values():
            group["input_activations"] |= {"strategy": "tensor", "dynamic": False}


class Breakage(NamedTuple):
    case: Case
    edit: Callable
    problem: str  # A regex for what `requant verify` reports.
    error: str | None  # A regex for what loading raises; None if only the logits show it.

    def __str__(self):
        return f"{self.edit.__name__}-{self.case}"

    def broken_copy(self, good, folder):
        """Without the manifest, whose checksums would give away any edit."""
        shutil.copytree(good, folder, ignore=shutil.ignore_patterns(MANIFEST, ".requant"))
        self.edit(folder)
        return folder


DENSE, MOE = Case("vllm", "qwen2", "w8a8"), Case("vllm", "qwen3-moe", "w8a8")
ASCEND = Case("vllm-ascend", "qwen2", "w8a8")
STATIC = ASCEND._replace(request="w8a8-static")
BREAKAGES = [
    Breakage(DENSE, split_group, "k_proj.* fuse", "different quantization schemes"),
    Breakage(DENSE, flatten_scale, "o_proj.weight_scale has shape", "AssertionError"),
    Breakage(DENSE, drop_scale, "k_proj.*scale", "unfilled.*qkv_proj.weight_scale"),
    Breakage(MOE, unignore_router, "mlp.gate .*ignore", "unfilled.*gate.weight_scale"),
    Breakage(
        MOE, make_all_static, "static.*experts|experts.*static", "Unsupported FusedMoe scheme"
    ),
    Breakage(ASCEND, split_group, "k_proj.* fuse", "Not all shards"),
    Breakage(ASCEND, unlist_layer, "does not list .*o_proj", "o_proj.weight_(scale|offset)"),
    Breakage(ASCEND, flatten_scale, "o_proj.weight_scale has shape", "AssertionError"),
    Breakage(ASCEND, drop_scale, "k_proj.*scale", "unfilled.*qkv_proj.weight_scale"),
    Breakage(
        ASCEND, add_stale_index, "model.safetensors.index.json", "model-00001|any model weights"
    ),
    Breakage(STATIC, forget_input_offset, "quant_bias", None),
    Breakage(STATIC, forget_bias, "quant_bias", None),
    Breakage(STATIC, swap_dtype, "deq_scale is F32", None),
    Breakage(STATIC._replace(dtype="fp16"), swap_dtype, "deq_scale is I64", None),
    Breakage(ASCEND._replace(model="deepseek-v3"), quantize_kv_b_proj, "kv_b_proj", "kv_b_proj"),
    Breakage(
        ASCEND._replace(model="qwen3-moe"),
        make_ascend_experts_static,
        "static.*experts|experts.*static",
        "quant_type=W8A8 for layer_type=moe",
    ),
]
