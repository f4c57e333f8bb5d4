"""Running folders in transformers."""

import torch
from llmcompressor.modeling.moe.linearize import load_quantizable_moe
from transformers import AutoConfig, AutoModelForCausalLM, conversion_mapping


class StrictLoader:
    """transformers only warns of tensors that it lacks or does not use; here that is a failure."""

    @classmethod
    def from_pretrained(cls, folder, dtype):
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, output_loading_info=True
        )
        assert {kind: list(keys) for kind, keys in report.items() if keys} == {}
        return model


def load_model(folder, dtype=torch.float32):
    return StrictLoader.from_pretrained(folder, dtype=dtype)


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


@torch.no_grad()
def logits_of(model, tokens):
    return model(tokens, use_cache=False).logits.float()
