"""Compares the modules that were read back from MindIE with those of the source."""

import json

import torch
from safetensors.torch import save_file

from folders import CONFIG, read_json, read_tensors
from models import load_model, logits_of

# Of a module's weight and bias together. Rounding a normal row to INT8 gives about 0.007.
MAX_INT8_ERROR = 0.012
MAX_FLOAT_ERROR = 0.004  # BF16's rounding, of a router's bias that MindIE shifts.


def source_tensors(source):
    tensors = {name: tensor.float() for name, tensor in read_tensors(source).items()}
    return {"lm_head.weight": tensors["model.embed_tokens.weight"]} | tensors


def bias_name(module, tensors):
    router_biases = [f"{module}.e_score_correction_bias"]
    if module.endswith(".gate"):
        router_biases.append(module.replace(".gate", ".moe_statics.e_score_correction_bias"))
    return next((name for name in router_biases if name in tensors), f"{module}.bias")


def wrong_modules(modules, schemes, source):
    """The relative error of each module that is too far from the source's for rounding."""
    tensors, wrong = source_tensors(source), {}
    for module, (weight, bias) in modules.items():
        name = bias_name(module, tensors)
        exact_bias = tensors.get(name, torch.zeros_like(bias)).flatten()
        if "e_score" in name:  # MindIE shifts it, which changes no choice of experts.
            exact_bias = exact_bias - exact_bias.min()
        exact = torch.column_stack([tensors[f"{module}.weight"], exact_bias])
        error = float((torch.column_stack([weight, bias]) - exact).norm() / exact.norm())
        is_float = schemes.get(module, "float") == "float"
        if not error < (MAX_FLOAT_ERROR if is_float else MAX_INT8_ERROR):
            wrong[module] = error
    return wrong


def logits_with(modules, source, folder):
    """Of the source's model with these modules in place of all its own."""
    own, tensors = source_tensors(source), {}
    for module, (weight, bias) in modules.items():
        tensors[f"{module}.weight"] = weight.contiguous()
        if (name := bias_name(module, own)) in own:
            tensors[name] = bias.reshape(own[name].shape).contiguous()
    assert tensors.keys() == own.keys()
    save_file(tensors, folder / "model.safetensors")
    (folder / CONFIG).write_text(json.dumps(read_json(source, CONFIG)))
    return logits_of(load_model(folder, tie_word_embeddings=False))
