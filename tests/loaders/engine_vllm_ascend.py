"""vllm-ascend's quantization classes on top of vLLM. Importing this patches vLLM."""

from importlib import import_module

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase

import without_npu

without_npu.install()
# Importing these registers them with vLLM.
import_module("vllm_ascend.quantization.configs.modelslim_config")
import_module("vllm_ascend.quantization.configs.compressed_tensors_config")

SCHEMES = {
    "UnquantizedLinearMethod": "float",
    "UnquantizedFusedMoEMethod": "float",
    "AscendW8A8LinearMethod": "w8a8-static",
    "AscendW8A8DynamicLinearMethod": "w8a8",
    "AscendW8A8DynamicFusedMoEMethod": "w8a8",
    "AscendW8A16LinearMethod": "w8a16",
    "AscendW4A8DynamicFusedMoEMethod": "w4a8",
    "AscendW4A16FusedMoEMethod": "w4a16",
    "AscendW8A8SLinearMethod310": "w8a8s",
}


def quantization_of(folder):
    return import_module("vllm_ascend.quantization.utils").detect_quantization_method(str(folder))


def is_unused(parameter):
    """Dynamic layers declare an offset that they never read, and compressed-tensors has none."""
    method = get_current_vllm_config().model_config.quantization
    return method == "compressed-tensors" and parameter.endswith("weight_offset")


def scheme_of(layer):
    method = getattr(layer.quant_method, "quant_method", layer.quant_method)
    return SCHEMES[type(method).__name__]


def finish_loading(projections):
    for name, layer in projections.items():
        if isinstance(layer, LinearBase) and scheme_of(layer) != "float":
            # vllm-ascend asserts this in its attention, which cannot be imported here.
            assert not name.endswith(".kv_b_proj"), "kv_b_proj is quantized"
            layer.quant_method.process_weights_after_loading(layer)
