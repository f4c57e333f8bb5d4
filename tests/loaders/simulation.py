"""An Ascend folder as a transformers model, by the formulas of the device's kernels."""

from functools import partial

import torch

from arithmetic import deq_scale_values, integer_product, round_per_token, static_codes
from folders import DESCRIPTION, parts_of, read_json, read_tensors
from models import load_model


def int8_layers(tensors):
    modules = [name.removesuffix(".weight") for name, t in tensors.items() if t.dtype == torch.int8]
    return {
        module: parts_of(tensors, module) for module in modules if f"{module}.weight" in tensors
    }


def row_scales(parts):
    """[N, 1]. msModelSlim's new writer gives a static layer only their product with input_scale."""
    if "weight_scale" in parts:
        return parts["weight_scale"].float()
    return (deq_scale_values(parts["deq_scale"]) / parts["input_scale"].float())[:, None]


def dequantize(parts):
    return parts["weight"].float() * row_scales(parts)


def static_linear(parts, x):
    codes = static_codes(x, parts["input_scale"], parts["input_offset"])
    return integer_product(
        codes, parts["weight"].T, parts["quant_bias"], parts["deq_scale"]
    ).float()


def weight_only_linear(parts, x):
    return x @ dequantize(parts).T + parts.get("bias", 0)


def dynamic_linear(parts, x):
    return weight_only_linear(parts, round_per_token(x, torch.int8))


LINEARS = {"W8A8": static_linear, "W8A8_DYNAMIC": dynamic_linear, "W8A16": weight_only_linear}


def simulate(source, folder):
    """For dense models, quantized without smoothing."""
    model, description = load_model(source), read_json(folder, DESCRIPTION)
    for module, parts in int8_layers(read_tensors(folder)).items():
        linear = LINEARS[description[f"{module}.weight"]]
        model.get_submodule(module).forward = partial(linear, parts)
    return model
