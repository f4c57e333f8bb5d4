"""Running folders that have a tensor for each expert, with a Linear module for each."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from llmcompressor.modeling.moe.conversion_mappings import ARCH_TO_2D_MAPPINGS
from llmcompressor.modeling.moe.linearize import load_quantizable_moe
from transformers import (  # type: ignore[import-not-found, unused-ignore]
    AutoConfig,
    conversion_mapping,
)

from benchmarks.folders import tensor_names
from benchmarks.models import StrictLoader, load_model

# llm-compressor expects Granite's experts in stacks. Separate ones already have the modules' names.
ARCH_TO_2D_MAPPINGS["granitemoe"] = ([], [])


def has_separate_experts(folder: Path) -> bool:
    shards = folder.glob("*.safetensors")
    return any(".experts.0." in name for shard in shards for name in tensor_names(shard))


def load_with_separate_experts(folder: Path) -> Any:
    """transformers alone fuses the experts while loading, and fails on INT8 ones."""
    model_type = AutoConfig.from_pretrained(folder).model_type
    usual = conversion_mapping.get_checkpoint_conversion_mapping(model_type)
    try:
        with load_quantizable_moe(StrictLoader):
            return with_token_scales(load_model(folder))
    finally:
        # llm-compressor leaves its own mapping registered, which breaks later plain loads.
        conversion_mapping.register_checkpoint_conversion_mapping(model_type, usual, overwrite=True)


def with_token_scales(model: Any) -> Any:
    """compressed-tensors gives each token a scale only in a 3-D input. An expert's input is 2-D,
    and would get one scale for all its tokens, which no server does."""
    for module in model.modules():
        if getattr(module, "quantization_scheme", None) and isinstance(module, torch.nn.Linear):
            # A bound method, because compressed-tensors' offloading unwraps it.
            module.forward = MethodType(partial(run_as_batch, module.forward), module)
    return model


def run_as_batch(forward: Callable[[Any], Any], _module: Any, x: torch.Tensor) -> Any:
    return forward(x.unsqueeze(0)).squeeze(0) if x.ndim == 2 else forward(x)
