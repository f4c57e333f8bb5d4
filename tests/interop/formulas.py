"""What PyTorch gives for each formula that requant implements."""

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

SCHEMES = ["w8a8", "w8a16", "fp8"]
# The row of the divisors that each scheme uses.
GOALS = {"w8a8": 0, "w8a8-static": 1, "w8a16": 2}


def spread(grid, block, shape):
    """One F32 value per weight, from one per block of the last two axes; edges may be ragged."""
    rows = torch.arange(shape[-2]) // block[0]
    columns = torch.arange(shape[-1]) // block[1]
    return grid.float()[..., rows, :][..., columns]


def dequantize(codes, scales, block):
    return codes.float() * spread(scales, block, codes.shape)


def quantize(module, weight, scheme, dtype):
    """The tensors that stand for one weight in a compressed-tensors folder."""
    weight = weight.float()
    largest = 448 if scheme == "fp8" else 127
    scale = (weight.abs().amax(dim=1, keepdim=True) / largest).to(dtype)
    scaled = (weight / scale.float()).clamp(-largest, largest)
    codes = scaled.to(torch.float8_e4m3fn) if scheme == "fp8" else scaled.round().to(torch.int8)
    if scheme == "w8a16":
        stored = {
            "weight_packed": pack_to_int32(codes, 8),
            "weight_shape": torch.tensor(codes.shape),
        }
    else:
        stored = {"weight": codes}
    return in_module(module, stored | {"weight_scale": scale})


def quantize_all(weights, scheme, dtype):
    tensors = {}
    for name, weight in weights.items():
        tensors |= quantize(name.removesuffix(".weight"), weight, scheme, dtype)
    return tensors


def in_module(module, tensors):
    return {f"{module}.{name}": tensor for name, tensor in tensors.items()}


def codes_of(tensors, name):
    """The INT8 codes of a weight, packed or not."""
    packed = tensors.get(f"{name}_packed")
    return tensors[name].int() if packed is None else packed.view(torch.uint8).int() - 128


def steps_from(weight, written, name):
    """How many of its row's steps each stored code is from the weight."""
    codes = codes_of(written, name)
    assert codes.abs().amax(dim=1).min() >= 126
    return (codes - (weight / written[f"{name}_scale"].float()).clamp(-127, 127)).abs()
