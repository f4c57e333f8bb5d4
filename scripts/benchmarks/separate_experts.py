"""Running folders that have a tensor for each expert, with a Linear module for each."""

from pathlib import Path
from typing import Any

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
            return load_model(folder)
    finally:
        # llm-compressor leaves its own mapping registered, which breaks later plain loads.
        conversion_mapping.register_checkpoint_conversion_mapping(model_type, usual, overwrite=True)
