"""Folders that llm-compressor wrote convert to the weights that transformers reads from them."""

import pytest
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

from benchmarks.program import requant
from checkpoints import assert_same_bytes, read_tensors
from families import Variant, write_model
from loading import load_model
from peer_rounding import write_rounded


def int8(**weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "int", **weights}}
    return {"config_groups": {"group_0": group}}


RECIPES = {
    **{name: {"scheme": name} for name in ("W8A8", "W8A16", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8")},
    "int8-channel-zeros": int8(strategy="channel", symmetric=False),
    "int8-group-zeros": int8(strategy="group", group_size=32, symmetric=False),
}


def write_quantized_llama(folder, recipe):
    """Its sizes are whole numbers of FP8 blocks."""
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4}
    variant = Variant("llama", sizes).changed(num_hidden_layers=1)
    original = write_model(folder.with_name("original"), variant)
    write_rounded(load_model(original, dtype="auto"), folder, **recipe)


@pytest.mark.parametrize("recipe", RECIPES)
def test_convert(tmp_path, recipe):
    source, output = tmp_path / "source", tmp_path / "output"
    write_quantized_llama(source, RECIPES[recipe])
    assert any(name.endswith("weight_scale") for name in read_tensors(source))
    model = AutoModelForCausalLM.from_pretrained(
        source, quantization_config=CompressedTensorsConfig(dequantize=True)
    )
    expected = {name: t for name, t in model.state_dict().items() if name.endswith(".weight")}

    requant("convert", source, output)

    assert_same_bytes(read_tensors(output), expected)
