"""Running folders in transformers."""

from llmcompressor.modeling.moe.conversion_mappings import ARCH_TO_2D_MAPPINGS, ARCH_TO_IMPORT_PATHS
from transformers.core_model_loading import WeightRenaming

from benchmarks.models import load_model, logits_of
from benchmarks.separate_experts import load_with_separate_experts

__all__ = ["load_model", "load_with_separate_experts", "logits_of"]

# llm-compressor does not list these two families, whose experts are laid out as the others'.
for family, prefix in ("deepseek_v2", "DeepseekV2"), ("ernie4_5_moe", "Ernie4_5_Moe"):
    package = f"transformers.models.{family}"
    ARCH_TO_IMPORT_PATHS[family] = (
        f"{package}.configuration_{family}.{prefix}Config",
        f"{package}.modeling_{family}.{prefix}Experts",
    )


# Nor does it list the names of Mixtral's separate experts.
ARCH_TO_2D_MAPPINGS["mixtral"] = (
    [".experts.gate_up_proj", ".experts.down_proj"],
    [
        WeightRenaming(rf"\.experts\.(\d+)\.{stored}\.", rf".experts.\1.{loaded}.")
        for stored, loaded in [("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj")]
    ],
)
