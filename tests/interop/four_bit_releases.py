"""Kimi-K2.5 and DeepSeek-V4 in the encodings that they are published in."""

import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

from benchmarks.shapes import BLOCK, GROUP, PACKED_INT4, V4
from checkpoints import read_config, read_tensors, write_source
from release_folders import write_release
from releases import RELEASES

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
STEP = 2.0**-5  # Every scale. A power of two keeps the values exact in BF16.
FOUR_BIT = {
    "kimi-k2.5": RELEASES["kimi-k2.5"],
    # vLLM takes only the release's head sizes.
    "deepseek-v4": RELEASES["deepseek-v4"].changed(
        head_dim=512, qk_rope_head_dim=64, index_head_dim=128
    ),
}


def scales(weight, rows, columns):
    return torch.full((-(-len(weight) // rows), -(-weight.shape[1] // columns)), STEP)


def int4(weight):
    """Each of these gives the stored tensors, and their values in steps."""
    codes = (weight / STEP).round().clamp(-8, 7)
    return {
        "weight_packed": pack_to_int32(codes.to(torch.int8), 4),
        "weight_scale": scales(weight, 1, GROUP).bfloat16(),
        "weight_shape": torch.tensor(weight.shape, dtype=torch.int32),
    }, codes


def fp4(weight):
    nearest = (weight.abs()[..., None] / STEP - FP4_VALUES).abs().argmin(-1)
    codes = FP4_VALUES[nearest] * weight.sign()
    scale = scales(weight, 1, GROUP).to(torch.float8_e8m0fnu)
    return {"weight": pack_fp4_to_uint8(codes).view(torch.int8), "scale": scale}, codes


def fp8(weight):
    codes = (weight / STEP).to(torch.float8_e4m3fn)
    scale = scales(weight, BLOCK, BLOCK).to(torch.float8_e8m0fnu)
    return {"weight": codes, "scale": scale}, codes.float()


def encoder_of(name, module):
    if ".experts." in module:
        return int4 if name == "kimi-k2.5" else fp4
    is_fp8 = module.endswith(("attn.wq_a", "wq_b", "attn.wkv", "wo_a", "wo_b", "w1", "w2", "w3"))
    return fp8 if name == "deepseek-v4" and is_fp8 else None


def write_four_bit(folder, twin, name):
    """`twin` gets the same values in BF16."""
    write_release(twin, FOUR_BIT[name], mtp=name == "deepseek-v4")
    config, stored = read_config(twin), {}
    values = {key: tensor.clone() for key, tensor in read_tensors(twin).items()}
    for key, tensor in values.items():
        module = key.removesuffix(".weight")
        if encode := encoder_of(name, module):
            parts, codes = encode(tensor.float())
            stored |= {f"{module}.{leaf}": part for leaf, part in parts.items()}
            tensor.copy_(codes * STEP)
        else:
            stored[key] = tensor
    write_source(twin, config, values)
    if name == "kimi-k2.5":
        config["text_config"]["quantization_config"] = PACKED_INT4
    else:
        config |= {key: V4[key] for key in ("expert_dtype", "quantization_config")}
    return write_source(folder, config, stored)
