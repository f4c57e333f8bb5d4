"""4-bit sources that msModelSlim's and vLLM's code packs or decodes."""

import json
import os
import subprocess
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.program import requant
from folders import read_tensors

MODULE = "model.layers.0.mlp.down_proj"
ROWS, COLS, GROUP = 40, 4224, 128
MODELSLIM_CASES = ["deepseek"] + [
    f"{kind}-{group_size}-{packing}"
    for kind in ("W4A8_DYNAMIC", "W4A16")
    for group_size in (0, 64)
    for packing in ("packed", "unpacked")
]


def from_vllm(module):
    """vllm-ascend's plugin would ask for an NPU."""
    with patch.dict(os.environ, VLLM_PLUGINS=""):
        return import_module(f"vllm.model_executor.layers.quantization.utils.{module}")


def assert_converts(source, output, values):
    dtype = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}[values.dtype]
    requant("convert", source, output, "--dtype", dtype)
    ((name, actual),) = read_tensors(output).items()
    assert (name, actual.dtype) == (f"{MODULE}.weight", values.dtype)
    assert torch.equal(actual.view(torch.uint8), values.contiguous().view(torch.uint8))


def assert_parts_convert(folder, rules, parts, values):
    source = folder / "source"
    source.mkdir()
    (source / "config.json").write_text(json.dumps({"quantization_config": rules}))
    stored = {f"{MODULE}.{name}": part.contiguous() for name, part in parts.items()}
    save_file(stored, source / "model.safetensors")
    assert_converts(source, folder / "output", values)


@pytest.fixture(scope="module")
def modelslim_cases(tmp_path_factory):
    home = tmp_path_factory.mktemp("int4")
    python = Path(os.environ["MODELSLIM_VENV"]) / "bin" / "python"
    subprocess.run([python, Path(__file__).with_name("run_modelslim_int4.py"), home], check=True)
    return home


@pytest.mark.parametrize("case", MODELSLIM_CASES)
def test_modelslim(tmp_path, modelslim_cases, case):
    (values,) = load_file(modelslim_cases / f"{case}.safetensors").values()

    assert_converts(modelslim_cases / case, tmp_path / "output", values)


def test_modelopt_nvfp4(tmp_path):
    parts = {
        "weight": torch.randint(256, (33, 2056), dtype=torch.uint8),
        "weight_scale": torch.randint(127, (33, 257), dtype=torch.uint8).view(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(1.2345e-4),
    }
    decode = from_vllm("nvfp4_emulation_utils").dequantize_to_dtype
    values = decode(*parts.values(), torch.float32, swizzle=False)
    rules = {"quant_method": "modelopt", "quant_algo": "NVFP4"}

    assert_parts_convert(tmp_path, rules, parts | {"input_scale": torch.tensor(0.5)}, values)


def test_awq(tmp_path):
    quant_utils = from_vllm("quant_utils")
    values, codes, scales, zeros = quant_utils.quantize_weights(
        torch.randn(COLS, ROWS).half(), quant_utils.scalar_types.uint4, GROUP, zero_points=True
    )
    parts = {
        "qweight": quant_utils.awq_pack(codes, 4, COLS, ROWS),
        "qzeros": quant_utils.awq_pack(zeros, 4, COLS // GROUP, ROWS),
        "scales": scales,
    }
    rules = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True}

    assert_parts_convert(tmp_path, rules, parts, values.T)


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("bits", [4, 8])
def test_gptq(tmp_path, bits, version):
    quant_utils = from_vllm("quant_utils")
    code = getattr(quant_utils.scalar_types, f"uint{bits}")
    values, codes, scales, zeros = quant_utils.quantize_weights(
        torch.randn(COLS, ROWS).half(), code, GROUP, zero_points=True
    )
    order = torch.randperm(COLS)
    parts = {
        "qweight": quant_utils.gptq_pack(codes[order], bits, COLS, ROWS),
        "qzeros": quant_utils.pack_cols(zeros - int(version == "gptq"), bits, COLS // GROUP, ROWS),
        "scales": scales,
        "g_idx": (order // GROUP).int(),
    }
    rules = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "desc_act": True}

    assert_parts_convert(tmp_path, rules | {"checkpoint_format": version}, parts, values[order].T)
