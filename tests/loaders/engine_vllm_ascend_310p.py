"""vllm-ascend with the 310P's quantization classes in place of its usual ones."""

from importlib import import_module

from engine_vllm_ascend import finish_loading, is_unused, quantization_of, scheme_of

__all__ = ["finish_loading", "is_unused", "quantization_of", "scheme_of"]

import_module("vllm_ascend._310p.quantization.modelslim_config")
