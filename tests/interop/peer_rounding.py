"""Checkpoints made by llm-compressor."""

from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier


def write_rounded(model, folder, **recipe):
    """Plain rounding of every projection, with no calibration."""
    modifier = QuantizationModifier(ignore=["lm_head"], **recipe)
    oneshot(model=model, recipe=modifier)
    model.save_pretrained(folder, save_compressed=True)
