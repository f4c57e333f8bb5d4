"""Checkpoints made by llm-compressor."""

import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from torch.utils.data import DataLoader


def write_rounded(model, folder, ignore=(), **recipe):
    """Plain rounding of every projection, with no calibration."""
    modifier = QuantizationModifier(ignore=["lm_head", *ignore], **recipe)
    oneshot(model=model, recipe=modifier)
    model.save_pretrained(folder, save_compressed=True)


def write_static(model, folder, samples, symmetric):
    """INT8, with one scale for the input of each projection. A sample is [1, tokens]."""
    group = int8_group(strategy="tensor", symmetric=symmetric)
    modifier = QuantizationModifier(ignore=["lm_head"], config_groups={"a": group})
    dataset = DataLoader([{"input_ids": sample[0]} for sample in samples])
    with torch.no_grad():
        # The peer demands a processor even for ready tokens.
        oneshot(model=model, recipe=modifier, dataset=dataset, pipeline="basic", processor=object())
    model.save_pretrained(folder, save_compressed=True)


def int8_group(targets=("Linear",), **inputs):
    int8 = {"num_bits": 8, "type": "int"}
    group = {"targets": list(targets), "weights": int8 | {"strategy": "channel"}}
    return group | {"input_activations": int8 | inputs} if inputs else group
