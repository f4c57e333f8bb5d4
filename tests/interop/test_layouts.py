"""Stacks of experts in each layout are split, and joined again, exactly."""

import re

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.program import requant
from checkpoints import assert_same_bytes, cast, read_config, read_tensors, write_source
from formulas import dequantize, in_module, quantize, quantize_all
from four_bit_releases import write_four_bit
from release_folders import auto_class, load_release, write_release
from stacked_releases import STACKED

MIXTURE = "model.layers.0.block"
ATTENTION = "model.layers.0.self_attn.o_proj"
# Experts, width and hidden size. In the last, each expert is longer than a window of the output.
SIZES = {"odd": (3, 37, 131), "square": (2, 64, 128), "large": (2, 1290, 1700)}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def usual_names(gate_up, down):
    return {"experts.gate_up_proj": gate_up, "experts.down_proj": down}


# From gate [E, I, H], up [E, I, H] and down [E, H, I], as transformers' models take them apart.
LAYOUTS = {
    "gemma4": lambda gate, up, down: usual_names(torch.cat([gate, up], 1), down),
    "llama4": lambda gate, up, down: usual_names(torch.cat([gate, up], 1).mT, down.mT),
    "gpt_oss": lambda gate, up, down: usual_names(interleaved(gate, up).mT, down.mT),
    "granitemoe": lambda gate, up, down: {
        "input_linear.weight": torch.cat([gate, up], 1),
        "output_linear.weight": down,
    },
    "step3p5": lambda gate, up, down: {
        "gate_proj.weight": gate,
        "up_proj.weight": up,
        "down_proj.weight": down,
    },
}


def interleaved(gate, up):
    return torch.stack([gate, up], 2).flatten(1, 2)


def stacks_of(family, parts):
    return in_module(MIXTURE, {n: t.contiguous() for n, t in LAYOUTS[family](*parts).items()})


def random_parts(size):
    torch.manual_seed(0)
    experts, width, hidden = SIZES[size]
    shapes = (width, hidden), (width, hidden), (hidden, width)
    return [torch.randn(experts, *shape).bfloat16() for shape in shapes]


def biases_of(family, parts):
    gate, up, down = (part[:, :, 0] for part in parts)
    biases = {"gate_up_proj_bias": interleaved(gate, up), "down_proj_bias": down.contiguous()}
    return in_module(f"{MIXTURE}.experts", biases if family == "gpt_oss" else {})


def single_experts(parts):
    return {
        f"{MIXTURE}.experts.{number}.{name}_proj.weight": weight.contiguous()
        for name, stack in zip(("gate", "up", "down"), parts, strict=True)
        for number, weight in enumerate(stack)
    }


def quantized_experts(family, parts, biases):
    if family != "gpt_oss":
        return quantize_all(single_experts(parts), "w8a8", torch.bfloat16)
    tensors = {}
    for name, stack in ("gate_up_proj", interleaved(*parts[:2])), ("down_proj", parts[2]):
        for number, weight in enumerate(stack):
            module = f"{MIXTURE}.experts.{number}.{name}"
            rows = quantize(module, weight, "w8a8", torch.bfloat16)
            tensors |= {key: tensor.T.contiguous() for key, tensor in rows.items()}
            tensors[f"{module}.bias"] = biases[f"{MIXTURE}.experts.{name}_bias"][number]
    return tensors


def write_model(folder, family, tensors, **settings):
    config = {"model_type": family, "torch_dtype": "bfloat16", **settings}
    return write_source(folder, config, tensors)


def rounded(stack):
    tensors = quantize("any", stack.flatten(0, 1), "w8a8", torch.bfloat16)
    return (tensors["any.weight"] * tensors["any.weight_scale"].float()).bfloat16().view_as(stack)


@pytest.mark.parametrize(
    ("family", "size"),
    [(family, size) for family in LAYOUTS for size in ("odd", "square")]
    + [(family, "large") for family in ("llama4", "gpt_oss", "granitemoe")],
)
def test_stacks_are_split_and_joined_again(tmp_path, family, size):
    parts = random_parts(size)
    biases = biases_of(family, parts)
    source = write_model(tmp_path / "source", family, stacks_of(family, parts) | biases)
    expected = quantized_experts(family, parts, biases)

    requant("quantize", source, tmp_path / "int8", "--method", "rtn")
    requant("quantize", tmp_path / "int8", tmp_path / "repacked", "--method", "rtn")
    requant("convert", tmp_path / "int8", tmp_path / "float")

    assert_same_bytes(read_tensors(tmp_path / "int8"), expected)
    assert_same_bytes(read_tensors(tmp_path / "repacked"), expected)
    assert requant("verify", tmp_path / "int8")["ok"]
    joined = stacks_of(family, map(rounded, parts)) | biases
    assert_same_bytes(read_tensors(tmp_path / "float"), joined)


@pytest.mark.parametrize("family", LAYOUTS)
def test_stacks_in_block_fp8(tmp_path, family):
    torch.manual_seed(0)
    parts = random_parts("odd")
    # The layout moves these indices as it does the weights, and so says where each one is stored.
    count, stored, values = parts[0].numel(), {}, torch.empty(3 * parts[0].numel())
    indices = [torch.arange(count).view_as(part) + n * count for n, part in enumerate(parts)]
    for name, index in stacks_of(family, indices).items():
        codes = (torch.randn(index.shape) * 50).to(torch.float8_e4m3fn)
        scales = torch.rand(len(codes), *(-(-side // 128) for side in codes.shape[1:])) + 0.1
        stored |= {name: codes, f"{name}_scale_inv": scales}
        values[index] = dequantize(codes, scales, (128, 128))
    biases = biases_of(family, parts)
    source = write_model(tmp_path / "source", family, stored | biases, quantization_config=FP8)

    requant("quantize", source, tmp_path / "output", "--method", "rtn")

    expected = quantized_experts(family, [values[index] for index in indices], biases)
    assert_same_bytes(read_tensors(tmp_path / "output"), expected)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("granitemoe", ["--skip", "*.input_linear", "--skip", "*.output_linear"]),
        ("step3p5", ["--skip", "*.experts.*"]),
        ("gpt_oss", ["--scheme", "fp8"]),
    ],
)
def test_stacks_stay_whole_if_no_expert_is_quantized(tmp_path, family, flags):
    parts = random_parts("odd")
    experts = stacks_of(family, parts) | biases_of(family, parts)
    weight = parts[0][0].clone()
    source = write_model(tmp_path / "source", family, experts | {f"{ATTENTION}.weight": weight})

    requant("quantize", source, tmp_path / "output", "--method", "rtn", *flags)

    scheme = "fp8" if "fp8" in flags else "w8a8"
    expected = experts | quantize(ATTENTION, weight, scheme, torch.bfloat16)
    assert_same_bytes(read_tensors(tmp_path / "output"), expected)


@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
def test_single_experts_are_stacked_in_another_dtype(tmp_path, dtype):
    parts = random_parts("odd")
    source = write_model(tmp_path / "source", "llama4", single_experts(parts))

    requant("convert", source, tmp_path / "output", "--dtype", dtype)

    wanted = torch.float16 if dtype == "fp16" else torch.float32
    assert_same_bytes(read_tensors(tmp_path / "output"), cast(stacks_of("llama4", parts), wanted))


@pytest.mark.parametrize("lost", ["0.gate_proj", "1.up_proj", "1.down_proj", "2.gate_proj"])
def test_a_missing_expert_is_refused(tmp_path, lost):
    tensors = single_experts(random_parts("odd"))
    del tensors[f"{MIXTURE}.experts.{lost}.weight"]
    source = write_model(tmp_path / "source", "llama4", tensors)

    with pytest.raises(RuntimeError, match=f"{lost[2:]} of expert {lost[0]}, which is missing"):
        requant("convert", source, tmp_path / "output")
    assert not (tmp_path / "output").exists()


@pytest.mark.parametrize("name", STACKED)
def test_transformers_loads_the_conversion_of_a_quantized_release(tmp_path, name):
    source = write_release(tmp_path / "source", STACKED[name])
    requant("quantize", source, tmp_path / "int8", "--method", "rtn")
    requant("convert", tmp_path / "int8", tmp_path / "float")

    load = auto_class(read_config(source)).from_pretrained
    expected = load(source, dtype=torch.float32).state_dict()
    model, report = load(tmp_path / "float", dtype=torch.float32, output_loading_info=True)

    assert not any(report.values())
    for key, tensor in model.state_dict().items():
        error = (tensor - expected[key]).norm() / expected[key].norm()
        assert error < 0.01, key
        assert error > 0 or not (".experts." in key and tensor.ndim == 3), key


@pytest.mark.parametrize("name", ["kimi-k2.5", "deepseek-v4"])
def test_a_converted_4_bit_release_is_its_float_twin(tmp_path, name):
    source = write_four_bit(tmp_path / "source", tmp_path / "twin", name)

    requant("convert", source, tmp_path / "output")

    assert not re.search("quantization_config|fp4", str(read_config(tmp_path / "output")))
    tokens = torch.arange(16)[None]
    ours, twins = (load_release(tmp_path / each)(tokens).logits for each in ("output", "twin"))
    assert torch.equal(ours, twins)


def test_deepseek_v4_for_ascend(tmp_path):
    source = write_four_bit(tmp_path / "source", tmp_path / "twin", "deepseek-v4")
    values = read_tensors(tmp_path / "twin")
    copies = {
        "mtp.0.emb.tok_emb.weight": values["embed.weight"],
        "mtp.0.head.weight": values["head.weight"],
    }

    requant("convert", source, tmp_path / "float", "--device", "910B")
    requant("quantize", source, tmp_path / "int8", "--method", "rtn", "--device", "910B")

    assert_same_bytes(read_tensors(tmp_path / "float"), values | copies)
    written = {}
    for shard in (tmp_path / "int8").glob("*.safetensors"):
        written |= load_file(shard)
    quantized = {name for name, tensor in written.items() if tensor.dtype == torch.int8}
    assert quantized == {name for name in values if re.search(r"attn\.wq_b|experts\.", name)}
    floats = {name: tensor for name, tensor in values.items() if name not in quantized} | copies
    assert_same_bytes({name: written[name] for name in floats}, floats)
