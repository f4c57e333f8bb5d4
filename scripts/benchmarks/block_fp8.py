"""DeepSeek's FP8 storage, made by PyTorch: E4M3 codes with an F32 scale per 128x128 block."""

import torch

from benchmarks.folders import Tensors
from benchmarks.shapes import BLOCK

E4M3_MAX = 448


def to_block_fp8(name: str, weight: torch.Tensor) -> Tensors:
    """The codes under `name`, and their scales."""
    rows, columns = weight.shape
    padded = torch.nn.functional.pad(weight.float(), (0, -columns % BLOCK, 0, -rows % BLOCK))
    blocks = padded.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    scales = blocks.abs().amax(dim=(1, 3), keepdim=True) / E4M3_MAX
    codes = (blocks / scales).clamp_(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
    return {
        name: codes.reshape(padded.shape)[:rows, :columns].contiguous(),
        f"{name}_scale_inv": scales[:, 0, :, 0].contiguous(),
    }
