"""Ascend W8A8 and W4A8 folders in transformers.

The same codes and scales are given compressed-tensors' names, so that the same arithmetic runs.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file

from benchmarks.folders import Tensors, write_folder

DESCRIPTION = "quant_model_description.json"
INT8 = {"num_bits": 8, "type": "int"}
PER_TOKEN = INT8 | {"strategy": "token", "symmetric": True, "dynamic": True}
INPUTS = {
    "W8A8_DYNAMIC": PER_TOKEN,
    "W4A8_DYNAMIC": PER_TOKEN,
    "W8A8": INT8 | {"strategy": "tensor", "symmetric": False, "dynamic": False},
}


def is_ascend(folder: Path) -> bool:
    return (folder / DESCRIPTION).exists()


@contextmanager
def as_compressed_tensors(folder: Path) -> Iterator[Path]:
    description = json.loads((folder / DESCRIPTION).read_text())
    layers = {kind: layers_of(kind, description) for kind in INPUTS}
    tensors: Tensors = {}
    for file in folder.glob("*.safetensors"):
        tensors |= load_file(file)
    for layer in layers["W8A8_DYNAMIC"] + layers["W4A8_DYNAMIC"]:
        assert not tensors.pop(f"{layer}.weight_offset").any(), layer
    for layer in layers["W4A8_DYNAMIC"]:
        unpack_row_pairs(layer, tensors)
    for layer in layers["W8A8"]:
        rename_static(layer, tensors)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = quantization_config(layers)
    with TemporaryDirectory(dir=folder.parent) as scratch:
        renamed = Path(scratch, "model")
        write_folder(renamed, config, [tensors], 1)
        yield renamed


def layers_of(kind: str, description: dict[str, Any]) -> list[str]:
    names = [name for name, value in description.items() if value == kind]
    return [name.removesuffix(".weight") for name in names if name.endswith(".weight")]


def unpack_row_pairs(layer: str, tensors: Tensors) -> None:
    """`scale_bias` only undoes what the device's kernel takes from its inputs."""
    del tensors[f"{layer}.scale_bias"]
    packed = tensors[f"{layer}.weight"]
    tensors[f"{layer}.weight"] = torch.stack([(packed << 4) >> 4, packed >> 4], 1).flatten(0, 1)


def rename_static(layer: str, tensors: Tensors) -> None:
    """`quant_bias` only repeats the float bias and the zero point, as integers."""
    del tensors[f"{layer}.quant_bias"]
    offset = tensors.pop(f"{layer}.input_offset")
    zero_point = offset.to(torch.int8)
    assert zero_point.eq(offset).all(), layer
    product = tensors.pop(f"{layer}.deq_scale")
    if product.dtype == torch.int64:  # F32 bits in the low half.
        product = product.to(torch.int32).view(torch.float32)
    tensors[f"{layer}.input_zero_point"] = zero_point
    tensors[f"{layer}.weight_scale"] = (product / tensors[f"{layer}.input_scale"]).unsqueeze(1)


def quantization_config(layers: dict[str, list[str]]) -> dict[str, Any]:
    weights = INT8 | {"strategy": "channel", "symmetric": True}
    return {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "compressed",
        "config_groups": {
            f"group_{kind}": {
                "targets": names,
                "weights": weights | {"num_bits": int(kind[1])},
                "input_activations": INPUTS[kind],
            }
            for kind, names in layers.items()
            if names
        },
    }
