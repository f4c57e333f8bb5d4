"""Running folders in transformers."""

from llmcompressor.modeling.moe.linearize import load_quantizable_moe
from transformers import AutoConfig, conversion_mapping

from benchmarks.models import StrictLoader, load_model, logits_of

__all__ = ["load_model", "load_with_separate_experts", "logits_of"]


def load_with_separate_experts(folder):
    """transformers alone fuses the experts while loading, and fails on INT8 ones."""
    model_type = AutoConfig.from_pretrained(folder).model_type
    usual = conversion_mapping.get_checkpoint_conversion_mapping(model_type)
    try:
        with load_quantizable_moe(StrictLoader):
            return load_model(folder)
    finally:
        # llm-compressor leaves its own mapping registered, which breaks later plain loads.
        conversion_mapping.register_checkpoint_conversion_mapping(model_type, usual, overwrite=True)
