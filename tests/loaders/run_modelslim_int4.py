"""Packs random 4-bit weights with msModelSlim, in its own environment: run_modelslim_int4.py FOLDER

Each case becomes a folder of FOLDER, and CASE.safetensors beside it has the values to expect.
"""

import json
import sys
from pathlib import Path

import torch
from msmodelslim.core.quant_service.modelslim_v1.save.utils.pack import (
    pack_fp4_to_uint8,
    process_scale,
    w4a8_pack_int4,
)
from msmodelslim.model.deepseek_v4.convert_fp8_to_bf16 import decode_fp4
from msmodelslim.pytorch.llm_ptq.llm_ptq_tools.save.complex_quantifier import _w4a16_pack_int4
from safetensors.torch import save_file

MODULE = "model.layers.0.mlp.down_proj"
ROWS, COLS, GROUP = 34, 4224, 64


def random_scales(groups, dtype=torch.float32):
    return torch.empty(ROWS, groups).uniform_(-9, -3).exp2().to(dtype)


def spread(grid):
    return grid.float().repeat_interleave(COLS // grid.shape[1], dim=1)


def w4a8(codes, group_size, is_packed):
    scales = random_scales(1)
    parts = {"weight_scale": scales, "weight_offset": torch.zeros(ROWS, 1)}
    if group_size:
        second = random_scales(COLS // group_size)
        parts |= {"weight_scale_second": second, "weight_offset_second": torch.zeros_like(second)}
        scales = scales * second  # As MindIE does.
    values = codes * spread(scales)
    if is_packed:
        parts["scale_bias"] = process_scale(MODULE, values, 16)
    return parts | {"weight": w4a8_pack_int4(codes) if is_packed else codes}, values


def w4a16(codes, group_size, is_packed):
    scales = random_scales(COLS // (group_size or COLS), torch.bfloat16)
    offsets = torch.randint(-8, 8, scales.shape).bfloat16()
    weight = _w4a16_pack_int4(codes, trans_flag=not group_size) if is_packed else codes
    parts = {"weight": weight, "weight_scale": scales, "weight_offset": offsets}
    return parts, (codes - spread(offsets)) * spread(scales)


def write_case(folder, parts, values, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"torch_dtype": "bfloat16"} | config))
    save_file({f"{MODULE}.{name}": t for name, t in parts.items()}, folder / "model.safetensors")
    save_file({f"{MODULE}.weight": values}, folder.with_suffix(".safetensors"))


def write_ascend(home, kind, make, group_size, is_packed):
    folder = home / f"{kind}-{group_size}-{'packed' if is_packed else 'unpacked'}"
    parts, values = make(
        torch.randint(-8, 8, (ROWS, COLS), dtype=torch.int8), group_size, is_packed
    )
    write_case(folder, parts, values, {})
    description = {f"{MODULE}.{name}": kind for name in parts}
    if is_packed:
        description |= {"version": "1.0.0", "group_size": group_size}
    (folder / "quant_model_description.json").write_text(json.dumps(description))


def write_deepseek(home):
    weight = pack_fp4_to_uint8(2 * torch.randn(ROWS, COLS)).view(torch.int8)
    scale = torch.randint(250, (ROWS, COLS // 32), dtype=torch.uint8).view(torch.float8_e8m0fnu)
    config = {"expert_dtype": "fp4", "quantization_config": {"quant_method": "fp8"}}
    write_case(
        home / "deepseek", {"weight": weight, "scale": scale}, decode_fp4(weight, scale), config
    )


def main(home):
    torch.manual_seed(0)
    write_deepseek(home)
    for kind, make in ("W4A8_DYNAMIC", w4a8), ("W4A16", w4a16):
        for group_size in 0, GROUP:
            for is_packed in False, True:
                write_ascend(home, kind, make, group_size, is_packed)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
