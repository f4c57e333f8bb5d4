"""Every source dialect decodes to PyTorch's bits, for `convert` and for `quantize`."""

import json
import re

import pytest
import torch

from benchmarks.program import requant
from checkpoints import (
    DTYPES,
    LLAMA,
    assert_same_bytes,
    cast,
    read_config,
    read_tensors,
    total_bytes,
    write_source,
)
from dialects import DIALECTS, SCALE_DTYPES, deepseek
from formulas import in_module, quantize_all

ATTENTION, MLP = "model.layers.0.self_attn.o_proj", "model.layers.0.mlp.down_proj"
EXPERTS = "model.layers.0.mlp.experts"


def write_dialect(folder, dialect):
    """Returns the values of its quantized weights, and its float tensors."""
    whole, whole_values = dialect.random_weight(256, 384)
    # 130 rows would give two blocks of 65 if their size were guessed from the scale grid.
    ragged, ragged_values = dialect.random_weight(130, 288 if dialect.block[1] == 32 else 301)
    codes = {name: ragged.pop(name) for name in ("weight", "weight_packed") if name in ragged}
    floats = {"model.norm.weight": torch.randn(384).bfloat16()}
    write_source(
        folder,
        LLAMA | {"quantization_config": dialect.config},
        in_module(ATTENTION, whole) | in_module(MLP, codes),
        in_module(MLP, ragged) | floats,  # These scales lie apart from their weight.
    )
    return {f"{ATTENTION}.weight": whole_values, f"{MLP}.weight": ragged_values}, floats


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dialect", DIALECTS)
def test_convert(tmp_path, dialect, dtype):
    source, output = tmp_path / "source", tmp_path / "output"
    weights, floats = write_dialect(source, DIALECTS[dialect])
    expected = cast(weights | floats, DTYPES[dtype])

    result = requant("convert", source, output, "--dtype", dtype)

    assert_same_bytes(read_tensors(output), expected)
    assert "quantization_config" not in read_config(output)
    assert (result["tensors"], result["output_bytes"]) == (len(expected), total_bytes(expected))


# INT8 with one scale for a whole row is repacked, not rounded again.
REPACKED = [name for name in DIALECTS if re.search(r"(int8|packed|sglang)-(tensor|channel)", name)]


@pytest.mark.parametrize("dialect", REPACKED)
def test_quantize_keeps_the_values_of_int8_rows(tmp_path, dialect):
    source, output = tmp_path / "source", tmp_path / "output"
    weights, _ = write_dialect(source, DIALECTS[dialect])

    requant("quantize", source, output, "--scheme", "w8a8")

    written = read_tensors(output)
    for name, values in weights.items():
        scale = written[f"{name}_scale"].float()
        # A scale may round to BF16. Only rows with a zero point may get new codes.
        allowed = values.abs() * 2**-8 + (scale * 0.501 if "zeros" in dialect else 0)
        assert ((written[name] * scale - values).abs() <= allowed).all()


@pytest.mark.parametrize("dialect", [name for name in DIALECTS if name not in REPACKED])
def test_quantize_starts_from_the_f32_values(tmp_path, dialect):
    source, output = tmp_path / "source", tmp_path / "output"
    weights, floats = write_dialect(source, DIALECTS[dialect])

    requant("quantize", source, output, "--method", "rtn", "--scheme", "w8a8")

    assert_same_bytes(read_tensors(output), quantize_all(weights, "w8a8", torch.bfloat16) | floats)


def test_pieces_that_share_a_scale(tmp_path):
    stored, values = DIALECTS["ct-fp8-tensor"].random_weight(300, 160)
    names = [f"model.ngram_embedding.shard_{number}.weight" for number in range(3)]
    source = write_source(
        tmp_path / "source",
        LLAMA | {"quantization_config": deepseek().config},
        *(
            {name: codes.clone()}
            for name, codes in zip(names, stored["weight"].chunk(3), strict=True)
        ),
        {"model.ngram_embedding.weight_scale": stored["weight_scale"]},
    )

    requant("convert", source, tmp_path / "output")

    expected = dict(zip(names, values.chunk(3), strict=True))
    assert_same_bytes(read_tensors(tmp_path / "output"), cast(expected, torch.bfloat16))


def test_modelopt_described_only_by_its_side_file(tmp_path):
    source, output = tmp_path / "source", tmp_path / "output"
    weights, floats = write_dialect(source, DIALECTS["modelopt"])
    (source / "config.json").write_text(json.dumps(LLAMA))
    (source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')

    requant("convert", source, output)

    assert_same_bytes(read_tensors(output), cast(weights | floats, torch.bfloat16))
    assert not (output / "hf_quant_config.json").exists()


@pytest.mark.parametrize("target", DTYPES)
@pytest.mark.parametrize("origin", ["bf16", "fp16"])
def test_every_16_bit_value_in_range(tmp_path, origin, target):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(DTYPES[origin])
    tensors = {"model.norm.weight": values[values.to(DTYPES[target]).isfinite()]}
    config = LLAMA | {"torch_dtype": str(DTYPES[origin]).removeprefix("torch.")}
    source = write_source(tmp_path / "source", config, tensors)

    requant("convert", source, tmp_path / "output", "--dtype", target)

    assert_same_bytes(read_tensors(tmp_path / "output"), cast(tensors, DTYPES[target]))


def write_fused_experts(folder, scale_dtype):
    """Three experts 160 wide: gate and up share a block, and each expert's last is ragged."""
    dialect, stored, values = deepseek(scale_dtype=SCALE_DTYPES[scale_dtype]), {}, {}
    for name, shape in ("gate_up_proj", (3, 320, 200)), ("down_proj", (3, 200, 160)):
        tensors, values[name] = dialect.random_weight(*shape)
        stored |= {name: tensors["weight"], f"{name}_scale_inv": tensors["weight_scale_inv"]}
    config = {
        "model_type": "qwen3_moe",
        "torch_dtype": "bfloat16",
        "hidden_size": 200,
        "moe_intermediate_size": 160,
        "num_experts": 3,
        "quantization_config": dialect.config,
    }
    write_source(folder, config, in_module(EXPERTS, stored))
    return values


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale_dtype", SCALE_DTYPES)
def test_convert_keeps_experts_fused(tmp_path, scale_dtype, dtype):
    source, output = tmp_path / "source", tmp_path / "output"
    values = write_fused_experts(source, scale_dtype)

    requant("convert", source, output, "--dtype", dtype)

    assert_same_bytes(read_tensors(output), cast(in_module(EXPERTS, values), DTYPES[dtype]))


def test_quantize_splits_fused_experts(tmp_path):
    source, output = tmp_path / "source", tmp_path / "output"
    values = write_fused_experts(source, "f32")
    gate, up = values["gate_up_proj"].chunk(2, dim=1)
    weights = {
        f"{EXPERTS}.{number}.{name}.weight": weight
        for name, stack in (
            ("gate_proj", gate),
            ("up_proj", up),
            ("down_proj", values["down_proj"]),
        )
        for number, weight in enumerate(stack)
    }

    requant("quantize", source, output, "--method", "rtn")

    assert_same_bytes(read_tensors(output), quantize_all(weights, "w8a8", torch.bfloat16))
