"""What the device kernels compute, in plain PyTorch."""

import torch


def per_token_codes(x, largest=127):
    """Unrounded codes, and each token's scale."""
    scale = x.float().abs().amax(-1, keepdim=True).clamp_min(1e-30) / largest
    return x.float() / scale, scale


def round_per_token(x, dtype):
    """The values that remain of x as INT8 or E4M3 with dynamic scales."""
    if dtype == torch.int8:
        codes, scale = per_token_codes(x)
        return codes.round() * scale
    codes, scale = per_token_codes(x, torch.finfo(dtype).max)
    return codes.to(dtype).float() * scale


def static_codes(x, scale, zero_point):
    return (x.float() / scale.float() + zero_point.float()).round().clamp(-128, 127)


def deq_scale_values(deq_scale):
    """For FP16 models it is I64, with F32 bits in the low half."""
    if deq_scale.dtype == torch.int64:
        return deq_scale.to(torch.int32).view(torch.float32)
    return deq_scale


def integer_product(codes, weight, quant_bias, deq_scale):
    """(codes @ weight + quant_bias) * deq_scale, for a weight [K, N]. F64 sums are exact."""
    return (codes.double() @ weight.double() + quant_bias) * deq_scale_values(deq_scale).double()


def spread(scales, weight):
    """A scale for each of the weight's columns, from one for each row or each group."""
    return scales.float().repeat_interleave(weight.shape[-1] // scales.shape[-1], -1)


def unpack_row_pairs(packed):
    """Ascend's INT4: row 2r in the low nibbles, and row 2r + 1 in the high ones."""
    return torch.stack([(packed << 4) >> 4, packed >> 4], -2).flatten(-3, -2)


def w4a8_product(x, packed, scales, scale_bias):
    """The kernel takes 8 from each input code, and only scale_bias makes up for that."""
    codes, token_scales = per_token_codes(x)
    weight = unpack_row_pairs(packed) * scales.float()
    return ((codes.round() - 8) @ weight.T + scale_bias.sum(-1)) * token_scales
