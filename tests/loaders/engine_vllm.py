"""vLLM as on a card that has every kernel. Importing this patches vLLM."""

from importlib import import_module
from unittest.mock import MagicMock

from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors, schemes

from arithmetic import round_per_token, spread, static_codes
from stand_ins import unpack

SCHEMES = {
    "UnquantizedLinearMethod": "float",
    "UnquantizedFusedMoEMethod": "float",
    "CompressedTensorsW8A8Int8": "w8a8",
    "CompressedTensorsW8A8Int8MoEMethod": "w8a8",
    "CompressedTensorsW8A8Fp8": "fp8",
    "CompressedTensorsW8A8Fp8MoEMethod": "fp8",
    "CompressedTensorsWNA16": "w{}a16",
    "CompressedTensorsWNA16MoEMethod": "w{}a16",
}


def quantization_of(_folder):
    return None  # config.json must say.


def is_unused(_parameter):
    return False


def scheme_of(layer):
    method = getattr(layer, "scheme", None) or layer.quant_method
    is_static = getattr(method, "is_static_input_scheme", False)
    name = SCHEMES[type(method).__name__].format(getattr(method, "num_bits", None))
    return name + ("-static" if is_static else "")


def finish_loading(_projections):
    """The stand-ins read weights as they were loaded."""


def product(x, weight, scale, bias):
    y = x.float() @ (weight.float() * spread(scale, weight)).T
    return y if bias is None else y + bias


def apply_w8a8(scheme, layer, x, bias=None):
    if scheme.is_static_input_scheme:
        zero = layer.input_scale * 0 if scheme.input_symmetric else layer.input_zero_point
        rounded = (static_codes(x, layer.input_scale, zero) - zero) * layer.input_scale
    else:
        rounded = round_per_token(x, layer.weight.dtype)
    return product(rounded, layer.weight, layer.weight_scale, bias).to(x.dtype)


def apply_weight_only(_scheme, layer, x, bias=None):
    weight = unpack(layer.weight_packed, x.shape[-1])
    return product(x, weight, layer.weight_scale, bias).to(x.dtype)


def replace(module, function, result):
    module = import_module(f"{compressed_tensors.__package__}.{module}")
    assert hasattr(module, function)
    setattr(module, function, lambda *_, **__: result)


def replace_kernels():
    compressed_tensors.CompressedTensorsConfig._check_scheme_supported = lambda *_, **__: True
    schemes.CompressedTensorsW8A8Int8.apply_weights = apply_w8a8
    schemes.CompressedTensorsW8A8Fp8.apply_weights = apply_w8a8
    schemes.CompressedTensorsWNA16.apply_weights = apply_weight_only
    linear, moe = "schemes.compressed_tensors", "compressed_tensors_moe.compressed_tensors_moe"
    replace(f"{linear}_w8a8_int8", "init_int8_linear_kernel", None)
    replace(f"{linear}_w8a8_fp8", "init_fp8_linear_kernel", MagicMock())
    replace(f"{linear}_wNa16", "choose_mp_linear_kernel", MagicMock(__name__="StandIn"))
    replace(f"{moe}_w8a8_int8", "select_int8_moe_backend", (None, None))
    replace(f"{moe}_w8a8_fp8", "select_fp8_moe_backend", (None, None))
    # Of vLLM's backends, only Marlin takes W8A16 experts with a scale per channel.
    backends = import_module(f"{compressed_tensors.__package__}.{moe}_wna16").WNA16MoEBackend
    replace(f"{moe}_wna16", "select_wna16_moe_backend", (backends.MARLIN, None))


replace_kernels()
