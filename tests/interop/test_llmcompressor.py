"""Folders that llm-compressor wrote pass `verify`, and convert to what transformers reads."""

import pytest
import torch
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

from benchmarks.program import requant
from checkpoints import assert_same_bytes, read_tensors
from families import MIXTURES, V3, Variant, write_model
from loading import load_model, load_with_separate_experts
from peer_rounding import write_rounded, write_static


def int8(**weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "int", **weights}}
    return {"config_groups": {"group_0": group}}


RECIPES = {
    **{name: {"scheme": name} for name in ("W8A8", "W8A16", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8")},
    "int8-channel-zeros": int8(strategy="channel", symmetric=False),
    "int8-group-zeros": int8(strategy="group", group_size=32, symmetric=False),
}


MIXTURE_MODELS = {
    "qwen": MIXTURES["qwen3-moe"].changed(num_hidden_layers=2, num_experts=4),
    "deepseek": V3.changed(num_hidden_layers=2, n_routed_experts=4),
}


@pytest.fixture
def llama(tmp_path):
    """Its sizes are whole numbers of FP8 blocks."""
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4}
    variant = Variant("llama", sizes).changed(num_hidden_layers=1)
    return load_model(write_model(tmp_path / "original", variant), dtype="auto")


def assert_passes(folder):
    for flags in ([], ["--engine", "vllm"]):
        result = requant("verify", folder, *flags)
        assert (result["ok"], result["problems"]) == (True, [])


@pytest.mark.parametrize("recipe", RECIPES)
def test_dense_passes_and_converts(tmp_path, llama, recipe):
    source, output = tmp_path / "source", tmp_path / "output"
    write_rounded(llama, source, **RECIPES[recipe])
    assert any(name.endswith("weight_scale") for name in read_tensors(source))
    assert_passes(source)
    model = AutoModelForCausalLM.from_pretrained(
        source, quantization_config=CompressedTensorsConfig(dequantize=True)
    )
    expected = {name: t for name, t in model.state_dict().items() if name.endswith(".weight")}

    requant("convert", source, output)

    assert_same_bytes(read_tensors(output), expected)


@pytest.mark.parametrize("symmetric", [True, False])
def test_static_passes(tmp_path, llama, symmetric):
    write_static(llama, tmp_path / "peer", [torch.arange(64)[None]], symmetric)
    assert any(name.endswith("input_scale") for name in read_tensors(tmp_path / "peer"))
    assert_passes(tmp_path / "peer")


@pytest.mark.parametrize("family", MIXTURE_MODELS)
def test_experts_pass(tmp_path, family):
    original = write_model(tmp_path / "original", MIXTURE_MODELS[family], spelling=5)
    model = load_with_separate_experts(original).bfloat16()
    write_rounded(model, tmp_path / "peer", ignore=[r"re:.*\.mlp\.gate$"], scheme="W8A8")
    assert any(".experts." in name and "scale" in name for name in read_tensors(tmp_path / "peer"))
    assert_passes(tmp_path / "peer")
