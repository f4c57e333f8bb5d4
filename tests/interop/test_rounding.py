"""Quantized codes and scales are PyTorch's, at any shape."""

import pytest
import torch

from benchmarks.program import requant
from benchmarks.sources import random_weight
from checkpoints import DTYPES, LLAMA, assert_same_bytes, cast, read_tensors, write_source
from formulas import SCHEMES, quantize_all

MODULE = "model.layers.0.mlp.down_proj"
WEIGHT, SCALE = f"{MODULE}.weight", f"{MODULE}.weight_scale"

each_scheme = pytest.mark.parametrize("scheme", SCHEMES)
each_output_dtype = pytest.mark.parametrize("dtype", ["bf16", "fp16"])


def quantized(folder, tensors, scheme, dtype, *flags):
    source, output = write_source(folder / "source", LLAMA, tensors), folder / "output"
    flags = "--method", "rtn", "--scheme", scheme, "--dtype", dtype, *flags
    requant("quantize", source, output, *flags)
    return read_tensors(output)


@each_scheme
@each_output_dtype
@pytest.mark.parametrize("source_dtype", DTYPES)
def test_random_weights(tmp_path, source_dtype, dtype, scheme):
    # Over 4 MiB of codes, so that a row straddles two work items. The factor keeps FP16 scales
    # normal; test_small_rows covers the others.
    weights = cast({WEIGHT: random_weight(1100, 4100) * 16}, DTYPES[source_dtype])

    actual = quantized(tmp_path, weights, scheme, dtype)

    assert_same_bytes(actual, quantize_all(weights, scheme, DTYPES[dtype]))


@each_scheme
@each_output_dtype
def test_ties_and_their_neighbours(tmp_path, dtype, scheme):
    if scheme == "fp8":
        levels = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    else:
        levels = torch.arange(128.0)
    ties = (levels[1:] + levels[:-1]) / 2
    row = torch.cat([levels, ties, ties.nextafter(levels[1:]), ties.nextafter(levels[:-1])])
    # Every BF16 mantissa as a scale: for most, multiplying by 1/s misses the tie that w/s hits.
    scales = torch.arange(128.0, 256.0)[:, None] / 2**14
    weights = {WEIGHT: torch.cat([row, -row]) * scales}

    actual = quantized(tmp_path, weights, scheme, dtype)

    assert_same_bytes(actual, quantize_all(weights, scheme, DTYPES[dtype]))


@pytest.mark.parametrize("scheme", ["w8a8", "fp8"])
@each_output_dtype
def test_small_rows(tmp_path, dtype, scheme):
    """Where amax/127 is zero or subnormal, any positive scale will do if it clips nothing."""
    weight = torch.randn(48, 64) * torch.arange(48.0).neg().exp2()[:, None]
    weight[-1] = 0

    actual = quantized(tmp_path, {WEIGHT: weight}, scheme, dtype)

    codes, scales = actual[WEIGHT].float(), actual[SCALE].float()
    assert scales.isfinite().all()
    assert (scales > 0).all()
    exact = weight / scales
    nearest = exact.to(torch.float8_e4m3fn).float() if scheme == "fp8" else exact.round()
    assert torch.equal(codes, nearest)


@each_scheme
@pytest.mark.parametrize("flags", [(), ("--max-shard-size", "2K")], ids=["one-shard", "recut"])
def test_odd_shapes_open_in_safetensors(tmp_path, scheme, flags):
    """Odd byte counts must leave no gap in the file, and packed rows need padding."""
    shapes = [(1, 1), (3, 5), (7, 2), (5, 33), (9, 127), (1, 1027), (33, 6)]
    weights = {
        f"model.layers.{number}.mlp.down_proj.weight": torch.randn(shape).bfloat16()
        for number, shape in enumerate(shapes)
    }
    others = {
        "model.norm.weight": torch.randn(7).bfloat16(),
        "model.mask": torch.tensor([True, False, True]),
        "model.step": torch.tensor(5),
        "model.empty": torch.zeros(0, dtype=torch.bfloat16),
        "model.layers.0.mlp.gate.e_score_correction_bias": torch.randn(3),
    }

    actual = quantized(tmp_path, weights | others, scheme, "bf16", *flags)

    assert_same_bytes(actual, quantize_all(weights, scheme, torch.bfloat16) | others)
