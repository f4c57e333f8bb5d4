"""Random weights in each source dialect, with the F32 values that they stand for."""

import math
from dataclasses import dataclass, field

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

from benchmarks.shapes import BLOCK_FP8
from formulas import spread

E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
SCALE_DTYPES = {
    "f32": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "e8m0": E8M0,
    "u8": torch.uint8,
}

# The rows and columns that share a scale.
ALL = 1 << 30
TENSOR, ROW, GROUP, BLOCK = (ALL, ALL), (1, ALL), (1, 32), (128, 128)
STRATEGIES = {
    TENSOR: {"strategy": "tensor"},
    ROW: {"strategy": "channel"},
    GROUP: {"strategy": "group", "group_size": 32},
    BLOCK: {"strategy": "block", "block_structure": [128, 128]},
}


@dataclass(frozen=True)
class Dialect:
    config: dict | None
    block: tuple[int, int]
    code_dtype: torch.dtype = E4M3
    scale_name: str = "weight_scale"
    scale_dtype: torch.dtype = torch.float32
    scale_axes: int = 2  # 0 holds a lone scale; 1 is flat; 4 is ModelOpt's [rows, 1, columns, 1].
    zero_points: bool = False
    packed: bool = False
    extras: list[str] = field(default_factory=list)  # Activation scales, which must be dropped.

    def random_weight(self, *shape):
        """The stored tensors, named within their module, and the weight's values."""
        grid = (
            *shape[:-2],
            *(math.ceil(n / b) for n, b in zip(shape[-2:], self.block, strict=True)),
        )
        codes = random_codes(shape, self.code_dtype)
        scales = random_scales(grid, self.scale_dtype)
        stored = {"weight": codes, self.scale_name: self.shaped(scales)}
        values = codes.float()
        if self.zero_points:
            zero_points = random_codes(grid, torch.int8)
            stored["weight_zero_point"] = self.shaped(zero_points)
            values -= spread(zero_points, self.block, shape)
        values *= spread(
            scales.view(E8M0) if scales.dtype == torch.uint8 else scales, self.block, shape
        )
        stored |= {name: torch.tensor(0.5) for name in self.extras}
        return pack(stored) if self.packed else stored, values

    def shaped(self, grid):
        if self.scale_axes == 4:
            return grid[:, None, :, None]
        return grid if self.scale_axes == 2 else grid.reshape([-1] * self.scale_axes)


def random_codes(shape, dtype):
    """Uniform over the finite codes, so subnormals and -0 are there too."""
    codes = torch.randint(256, shape, dtype=torch.uint8)
    codes[~codes.view(dtype).float().isfinite()] = 1
    return codes.view(dtype)


def random_scales(shape, dtype):
    """Small enough that FP16 never overflows, and that small codes reach its subnormals."""
    scales = torch.empty(shape).uniform_(-14, -4).exp2()
    return scales.to(E8M0).view(dtype) if dtype == torch.uint8 else scales.to(dtype)


def pack(stored):
    packed = dict(stored)
    codes = packed.pop("weight")
    packed["weight_packed"] = pack_to_int32(codes, 8).contiguous()
    packed["weight_shape"] = torch.tensor(codes.shape)
    if "weight_zero_point" in stored:
        zero_points = pack_to_int32(stored["weight_zero_point"], 8, packed_dim=0)
        packed["weight_zero_point"] = zero_points.contiguous()
    return packed


def deepseek(config=None, block=BLOCK, scale_name="weight_scale_inv", **storage):
    return Dialect(BLOCK_FP8 | (config or {}), block, scale_name=scale_name, **storage)


def compressed(format_name, block, code_dtype, zero_points=False, scale_dtype=torch.bfloat16):
    weights = {
        "num_bits": 8,
        "type": "int" if code_dtype == torch.int8 else "float",
        "symmetric": not zero_points,
        **STRATEGIES[block],
    }
    config = {
        "quant_method": "compressed-tensors",
        "format": format_name,
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }
    return Dialect(
        config,
        block,
        code_dtype,
        scale_dtype=scale_dtype,
        scale_axes=1 if block == TENSOR else 2,
        zero_points=zero_points,
        packed=format_name == "pack-quantized",
    )


def compressed_dialects():
    for block, strategy in STRATEGIES.items():
        name = strategy["strategy"]
        yield f"ct-fp8-{name}", compressed("float-quantized", block, E4M3)
        yield f"ct-int8-{name}", compressed("int-quantized", block, torch.int8)
        yield f"ct-int8-{name}-zeros", compressed("int-quantized", block, torch.int8, True)
        if block in (ROW, GROUP):
            yield f"ct-packed-{name}", compressed("pack-quantized", block, torch.int8)
            yield f"ct-packed-{name}-zeros", compressed("pack-quantized", block, torch.int8, True)
    yield "ct-naive", compressed("naive-quantized", ROW, E4M3, scale_dtype=torch.float32)
    yield "ct-mxfp8", compressed("mxfp8-quantized", GROUP, E4M3, scale_dtype=torch.uint8)


def quark(qscheme, block, weight=None, **storage):
    weight = {"dtype": "fp8_e4m3", "qscheme": qscheme, "is_dynamic": False} | (weight or {})
    config = {
        "quant_method": "quark",
        "global_quant_config": {"weight": weight, "bias": None},
        "layer_quant_config": {},
        "exclude": ["lm_head"],
        "export": {"weight_format": "real_quantized", "pack_method": "reorder"},
    }
    return Dialect(config, block, **storage)


STATIC_FP8 = {"quant_method": "fp8", "activation_scheme": "static"}
DIALECTS = {
    **{f"fp8-block-{name}": deepseek(scale_dtype=dtype) for name, dtype in SCALE_DTYPES.items()},
    "fp8-block-e5m2": deepseek({"fmt": "e5m2"}, code_dtype=E5M2),
    "fp8-block-oblong": deepseek({"weight_block_size": [64, 128]}, (64, 128)),
    "deepseek-v4": deepseek({"scale_fmt": "ue8m0"}, BLOCK, "scale", scale_dtype=E8M0),
    "deepseek-v4.1": deepseek({"weight_block_size": [32, 32]}, (32, 32), "scale", scale_dtype=E8M0),
    "ministral": deepseek(
        STATIC_FP8 | {"weight_block_size": None}, TENSOR, scale_axes=0, extras=["activation_scale"]
    ),
    "autofp8": Dialect(STATIC_FP8, TENSOR, scale_axes=0, extras=["input_scale"]),
    "autofp8-e5m2": Dialect(STATIC_FP8, TENSOR, E5M2, scale_axes=0),
    "mxfp8": Dialect({"quant_method": "mxfp8"}, GROUP, E4M3, "weight_scale_inv", torch.uint8),
    "fbgemm": Dialect({"quant_method": "fbgemm_fp8"}, ROW, extras=["input_scale_ub"]),
    "fbgemm-e5m2": Dialect({"quant_method": "fbgemm_fp8"}, ROW, E5M2),
    "modelopt": Dialect(
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        TENSOR,
        scale_axes=0,
        extras=["input_scale"],
    ),
    "modelopt-block": Dialect(
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, BLOCK, scale_axes=4
    ),
    "quark-tensor": quark("per_tensor", TENSOR, scale_axes=0, extras=["input_scale"]),
    "quark-channel": quark("per_channel", ROW, {"ch_axis": 0}, scale_axes=1),
    "quark-block": quark("per_block", BLOCK, {"block_size": [128, 128]}, scale_dtype=E8M0),
    "sglang-channel": Dialect({"quant_method": "w8a8_int8"}, ROW, torch.int8),
    "sglang-channel-unnamed": Dialect(None, ROW, torch.int8),
    "sglang-block": deepseek({"quant_method": "blockwise_int8"}, code_dtype=torch.int8),
    **dict(compressed_dialects()),
}
