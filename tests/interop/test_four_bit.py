"""4-bit sources, packed by their makers' code, decode to the bits of their makers' decoders."""

import json
from pathlib import Path

import pytest
import torch
from compressed_tensors.compressors import (
    MXFP4PackedCompressor,
    NVFP4PackedCompressor,
    PackedQuantizationCompressor,
)
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.quant_scheme import MXFP4, NVFP4
from tokenizers import Tokenizer
from transformers import GptOssConfig, GptOssForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from benchmarks.models import download
from benchmarks.program import requant
from checkpoints import (
    DTYPES,
    LLAMA,
    assert_same_bytes,
    cast,
    read_config,
    read_tensors,
    write_source,
)
from dialects import DIALECTS, E4M3, E8M0, random_scales
from families import Text, Variant, perplexity, write_model
from formulas import in_module, quantize_all, spread
from loading import load_model
from peer_rounding import write_rounded


def compressed_config(scheme, format_name):
    return {
        "quant_method": "compressed-tensors",
        "format": format_name,
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": scheme.model_dump(mode="json")},
    }


def random_words(*shape):
    return torch.randint(-(2**31), 2**31, shape).int()


def random_groups(cols, width):
    """A g_idx as activation order makes it."""
    return (torch.randperm(cols) // width).int()


class PackedInt:
    """Each source has a config, shapes, and a `weight` that gives stored tensors and F32 values."""

    def __init__(self, shapes, symmetric=True, group_size=None):
        strategy = "group" if group_size else "channel"
        weights = QuantizationArgs(
            num_bits=4, symmetric=symmetric, strategy=strategy, group_size=group_size
        )
        self.scheme = QuantizationScheme(targets=["Linear"], weights=weights)
        self.config, self.shapes = compressed_config(self.scheme, "pack-quantized"), shapes

    def weight(self, rows, cols):
        width = self.scheme.weights.group_size or cols
        scales = random_scales((rows, cols // width), torch.bfloat16)
        weight = 5 * torch.randn(rows, cols) * spread(scales, (1, width), (rows, cols))
        state = {"weight": weight, "weight_scale": scales}
        if not self.scheme.weights.symmetric:
            state["weight_zero_point"] = torch.randint(-8, 8, scales.shape, dtype=torch.int8)
        stored = PackedQuantizationCompressor.compress(state, self.scheme)
        widened = stored | {"weight_scale": scales.float()}
        return stored, PackedQuantizationCompressor.decompress(widened, self.scheme)["weight"]


class ReorderedInt:
    """compressed-tensors still has the packer, but no longer reads weight_g_idx."""

    shapes = ((33, 200), (5, 4136))

    def __init__(self, bits):
        weights = {"num_bits": bits, "strategy": "group", "group_size": 32, "symmetric": False}
        group = {"targets": ["Linear"], "weights": weights | {"actorder": "group"}}
        self.bits = bits
        self.config = {"quant_method": "compressed-tensors", "config_groups": {"all": group}}

    def weight(self, rows, cols):
        half, grid = 2 ** (self.bits - 1), (rows, -(-cols // 32))
        codes = torch.randint(-half, half, (rows, cols), dtype=torch.int8)
        zeros = torch.randint(-half, half, grid, dtype=torch.int8)
        scales, groups = random_scales(grid, torch.float16), random_groups(cols, 32)
        stored = {
            "weight_packed": pack_to_int32(codes, self.bits),
            "weight_zero_point": pack_to_int32(zeros, self.bits, packed_dim=0),
            "weight_scale": scales,
            "weight_shape": torch.tensor([rows, cols], dtype=torch.int32),
            "weight_g_idx": groups,
        }
        return stored, (codes.float() - zeros[:, groups]) * scales[:, groups].float()


class PackedFloat:
    """compressed-tensors decodes these to BF16 only."""

    def __init__(self, compressor, preset, format_name, shapes):
        self.compressor, self.shapes = compressor, shapes
        self.scheme = QuantizationScheme(targets=["Linear"], **preset)
        self.config = compressed_config(self.scheme, format_name)

    def weight(self, rows, cols):
        width = self.scheme.weights.group_size
        state = {"weight_scale": random_scales((rows, cols // width), E8M0).float()}
        if width == 16:
            scales = torch.empty(rows, cols // width).uniform_(0.01, 448).to(E4M3).float()
            state = {"weight_scale": scales, "weight_global_scale": torch.tensor([2345.678])}
        steps = state["weight_scale"] / state.get("weight_global_scale", 1)
        state["weight"] = 2 * torch.randn(rows, cols) * spread(steps, (1, width), (rows, cols))
        stored = self.compressor.compress(state, self.scheme)
        return stored, self.compressor.decompress(stored, self.scheme)["weight"]


class Awq:
    """Any words are valid. The last shapes take several bands, by reading and by mapping."""

    shapes = ((8, 192), (136, 4160), (32776, 64), (1048, 2112))

    def __init__(self, zero_point):
        self.config = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}
        self.config["zero_point"] = zero_point

    def weight(self, rows, cols):
        qweight, qzeros = random_words(cols, rows // 8), random_words(cols // 64, rows // 8)
        scales = random_scales((cols // 64, rows), torch.float16)
        unpacked = AutoAWQConverter.unpack_awq(qweight, qzeros, 4)
        codes, zeros = (part & 15 for part in AutoAWQConverter.reverse_awq_order(*unpacked, 4))
        stored, groups = {"qweight": qweight, "scales": scales}, torch.arange(cols) // 64
        if self.config["zero_point"]:
            stored["qzeros"] = qzeros
        else:
            zeros[:] = 8
        return stored, ((codes - zeros[groups]) * scales[groups].float()).T


class Gptq:
    """Its words are compressed-tensors', transposed. tests/loaders has vLLM's packer."""

    shapes = ((8, 200), (136, 4168), (4104, 72), (1048, 2112))

    def __init__(self, bits, group_size, **settings):
        self.config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, **settings}

    def weight(self, rows, cols):
        bits = self.config["bits"]
        width = self.config["group_size"] if self.config["group_size"] > 0 else cols
        half, grid = 2 ** (bits - 1), (rows, -(-cols // width))
        codes = torch.randint(-half, half, (rows, cols), dtype=torch.int8)
        zeros, scales = torch.randint(-half, half, grid), random_scales(grid, torch.float16)
        shortfall = self.config.get("checkpoint_format") != "gptq_v2"
        stored_zeros = ((zeros + half - int(shortfall)) % (2 * half) - half).to(torch.int8)
        ordered = (torch.arange(cols) // width).int()
        groups = random_groups(cols, width) if self.config.get("desc_act") else ordered
        stored = {
            "qweight": pack_to_int32(codes, bits).T,
            "qzeros": pack_to_int32(stored_zeros, bits, packed_dim=0).T,
            "scales": scales.T,
            "g_idx": groups,
            "bias": torch.zeros(rows).half(),  # AutoGPTQ adds it.
        }
        return stored, (codes - zeros[:, groups]) * scales[:, groups].float()


SOURCES = {
    "int4-kimi": PackedInt([(33, 96), (3, 8224), (300, 7168)], group_size=32),
    "int4-zeros": PackedInt([(33, 384), (9, 4224)], symmetric=False, group_size=128),
    "int4-odd-groups": PackedInt([(9, 105), (400, 5355)], symmetric=False, group_size=21),
    "int4-channel": PackedInt([(1, 1), (5, 3), (33, 301), (3, 4099)]),
    "int4-channel-zeros": PackedInt([(33, 301)], symmetric=False),
    "int4-g-idx": ReorderedInt(4),
    "int8-g-idx": ReorderedInt(8),
    "awq": Awq(zero_point=True),
    "awq-symmetric": Awq(zero_point=False),
    "gptq4": Gptq(4, 32),
    "gptq4-channel": Gptq(4, -1),
    "gptq4-v2-g-idx": Gptq(4, 128, desc_act=True, checkpoint_format="gptq_v2"),
    "gptq8-g-idx": Gptq(8, 64, desc_act=True),
    "gptq8-v2": Gptq(8, 128, checkpoint_format="gptq_v2"),
}
BF16_SOURCES = {
    "mxfp4": PackedFloat(MXFP4PackedCompressor, MXFP4, "mxfp4-pack-quantized", [(33, 4128)]),
    "nvfp4": PackedFloat(NVFP4PackedCompressor, NVFP4, "nvfp4-pack-quantized", [(33, 4112)]),
}


def contiguous(tensors):
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def random_layers(source, first=0):
    """The stored tensors and the values of a layer for each of the source's shapes."""
    stored, values = {}, {}
    for layer, shape in enumerate(source.shapes, first):
        module = f"model.layers.{layer}.mlp.down_proj"
        parts, weight = source.weight(*shape)
        stored |= in_module(module, contiguous(parts))
        values[f"{module}.weight"] = weight.contiguous()
    return stored, values


def assert_converts(source, expected, dtype="bf16"):
    output = source.with_name(dtype)
    requant("convert", source, output, "--dtype", dtype)
    assert_same_bytes(read_tensors(output), cast(expected, DTYPES[dtype]))
    assert not {"quantization_config", "expert_dtype"} & set(read_config(output))


@pytest.mark.parametrize("name", SOURCES)
def test_integers(tmp_path, name):
    stored, values = random_layers(SOURCES[name])
    config = LLAMA | {"quantization_config": SOURCES[name].config}
    source = write_source(tmp_path / "source", config, stored)

    assert_converts(source, values, "fp32")
    assert_converts(source, values, "bf16")
    requant("quantize", source, tmp_path / "int8", "--method", "rtn", "--scheme", "w8a8")
    assert_same_bytes(read_tensors(tmp_path / "int8"), quantize_all(values, "w8a8", torch.bfloat16))


@pytest.mark.parametrize("name", BF16_SOURCES)
def test_floats(tmp_path, name):
    stored, values = random_layers(BF16_SOURCES[name])
    config = LLAMA | {"quantization_config": BF16_SOURCES[name].config}

    assert_converts(write_source(tmp_path / "source", config, stored), values)


def test_gptq_with_other_settings_for_some_layers(tmp_path):
    usual, other = Gptq(4, 128), Gptq(8, 32)
    usual.shapes = other.shapes = [(24, 256)]
    (stored, values), (more, more_values) = random_layers(usual), random_layers(other, 1)
    rules = usual.config | {"dynamic": {r"+:.*\.1\..*": {"bits": 8, "group_size": 32}, "-:x": {}}}
    source = write_source(tmp_path / "source", LLAMA | {"quantization_config": rules}, stored, more)

    assert_converts(source, values | more_values)


@pytest.mark.parametrize("version", ["deepseek-v4", "deepseek-v4.1"])
def test_deepseek_fp8_with_fp4_experts(tmp_path, version):
    fp8, fp8_values = DIALECTS[version].random_weight(130, 288)
    fp4, fp4_values = BF16_SOURCES["mxfp4"].weight(33, 160)
    expert = {
        "weight": fp4["weight_packed"].view(torch.int8),
        "scale": fp4["weight_scale"].view(E8M0),
    }
    config = {"model_type": "deepseek_v4", "quantization_config": dict(DIALECTS[version].config)}
    (config if version == "deepseek-v4" else config["quantization_config"])["expert_dtype"] = "fp4"
    attention, experts = "layers.0.attn.wq_b", "layers.0.ffn.experts.0.w1"
    stored = in_module(attention, fp8) | in_module(experts, expert)

    assert_converts(
        write_source(tmp_path / "source", config, stored),
        {f"{attention}.weight": fp8_values, f"{experts}.weight": fp4_values},
    )


def random_blocks(name, *grid):
    """gpt-oss's two tensors for a stack of experts, and its values."""
    blocks = torch.randint(256, (*grid, 16), dtype=torch.uint8)
    scales = random_scales(grid, torch.uint8)
    stored = {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return stored, convert_moe_packed_tensors(blocks, scales)


def test_gpt_oss(tmp_path):
    """Each slab takes several bands, and windows end inside rows."""
    stored, values = {}, {}
    for name, rows, groups in ("gate_up_proj", 4201, 23), ("down_proj", 97, 37):
        parts, values[name] = random_blocks(name, 2, rows, groups)
        stored |= parts
    config = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
    experts = "model.layers.0.mlp.experts"
    source = write_source(tmp_path / "source", config, in_module(experts, stored))

    assert_converts(source, in_module(experts, values))


@pytest.mark.parametrize("name", ["int4-g-idx", "awq", "gptq4", "gptq8-g-idx"])
def test_eval_reads_tiles(tmp_path, name):
    """down_proj takes two tiles across, and the others many down."""
    sizes = {"hidden_size": 192, "intermediate_size": 4480, "num_hidden_layers": 1}
    original = write_model(tmp_path / "original", Variant("llama", sizes))
    stored, decoded, config = {}, read_tensors(original), read_config(original)
    for tensor_name, tensor in decoded.items():
        if ".mlp." not in tensor_name:
            stored[tensor_name] = tensor
            continue
        parts, values = SOURCES[name].weight(*tensor.shape)
        decoded[tensor_name] = values.contiguous()
        stored |= in_module(tensor_name.removesuffix(".weight"), contiguous(parts))
    rules = {"quantization_config": SOURCES[name].config}
    packed = write_source(tmp_path / "packed", config | rules, stored)
    plain = write_source(tmp_path / "plain", config, decoded)

    expected, result = Text(tmp_path / "text.jsonl", [40]).evaluate(plain, packed)

    assert (result["perplexity"], result["kl"]) == (expected["perplexity"], 0)


def test_gpt_oss_output_loads_in_transformers(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "vocab_size": 64}
    counts = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4}
    model = GptOssForCausalLM(GptOssConfig(num_hidden_layers=1, **sizes, **counts)).bfloat16()
    stored, expected = model.state_dict(), model.state_dict()
    for name in [name for name in stored if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, cols, rows = stored.pop(name).shape
        parts, expected[name] = random_blocks(name, experts, rows, cols // 32)
        stored |= parts
    config = model.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}

    requant("convert", write_source(tmp_path / "source", config, stored), tmp_path / "output")

    loaded = load_model(tmp_path / "output", dtype="auto").state_dict()
    assert_same_bytes(contiguous(loaded), contiguous(expected))


def test_smollm2_from_llmcompressor(tmp_path):
    """Its hidden size is 576, which groups of 128 do not divide."""
    original, source = download("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path / "source"
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 64}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    write_rounded(load_model(original, dtype="auto"), source, config_groups=groups)
    tokenizer = Tokenizer.from_file(str(original / "tokenizer.json"))
    ids = tokenizer.encode(Path(__file__).with_name("held_out.txt").read_text("utf-8")).ids[:96]
    text = tmp_path / "text.jsonl"
    text.write_text(json.dumps({"input_ids": ids}))
    model = load_model(source)
    expected = perplexity(model, [torch.tensor([ids])])

    (result,) = requant("eval", source, "--text", text)["models"]
    requant("convert", source, tmp_path / "output", "--dtype", "fp32")

    print(f"perplexity {result['perplexity']:.5f} for {expected:.5f}")
    assert result["perplexity"] == pytest.approx(expected, rel=1e-4)
    converted = load_model(tmp_path / "output").state_dict()
    assert_same_bytes(converted, {n: t for n, t in model.state_dict().items() if n in converted})
    assert requant("verify", source, "--engine", "vllm")["problems"] == []
