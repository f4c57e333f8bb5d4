"""Each server makes the same parameters of our folder as of the release that it came from."""

from functools import cache

import pytest
import torch

from benchmarks.program import requant
from folders import CONFIG, edited_json, edited_tensors, problems_of
from four_bit_releases import FOUR_BIT, write_four_bit
from parameters import parameters_in
from release_folders import write_release
from stacked_releases import STACKED

EXPERTS = {"w13_weight", "w2_weight"}
MLP = {"gate_up_proj", "down_proj"}
ATTENTION = {"qkv_proj", "o_proj"}
# The kinds of parameter that are INT8 by default, under the server's names.
QUANTIZED = {
    "llama4": EXPERTS | MLP,
    "step": EXPERTS,
    "granite": EXPERTS | ATTENTION,
    "qwen3-vl-moe": EXPERTS | ATTENTION,
    "gpt-oss": EXPERTS | ATTENTION,
    "gemma4-moe": EXPERTS | ATTENTION | MLP,
    "kimi-k2.5": EXPERTS | MLP | {"fused_qkv_a_proj", "q_b_proj", "o_proj"},
    "deepseek-v4": EXPERTS | MLP | {"wq_b"},
}
CASES = [(engine, name) for engine in ("vllm", "vllm-ascend") for name in STACKED | FOUR_BIT]


def drop_tower(folder):
    """Step-3.5, which transformers has only as the text model of Step-3.7."""
    with edited_json(folder, CONFIG) as config:
        text = config["text_config"]
        config.clear()
        config.update(text)
    with edited_tensors(folder) as tensors:
        for name in [name for name in tensors if name.startswith(("vision_model", "vit_"))]:
            del tensors[name]


@pytest.fixture(scope="module")
def release_of(tmp_path_factory):
    @cache
    def make(name):
        """The release, and a folder of its values in BF16."""
        folder = tmp_path_factory.mktemp("release")
        if name in FOUR_BIT:
            twin = tmp_path_factory.mktemp("twin")
            return write_four_bit(folder, twin, name), twin
        write_release(folder, STACKED[name])
        if name == "step":
            drop_tower(folder)
        return folder, folder

    return make


def quantized_kinds(server, twin, output):
    """Also checks every value."""
    expected, _ = parameters_in(server, twin)
    actual, quantized = parameters_in(server, output)
    # The Ascend format stores a tied head.
    assert all(name.endswith("lm_head.weight") for name in actual.keys() ^ expected.keys())
    for name, tensor in expected.items():
        error = (actual[name] - tensor).norm() / tensor.norm()
        assert error < 0.01 if name in quantized else torch.equal(actual[name], tensor), name
    return {name.removesuffix(".weight").rpartition(".")[2] for name in quantized}


@pytest.mark.parametrize(("engine", "name"), CASES)
def test_defaults(tmp_path, servers, release_of, engine, name):
    (source, twin), output = release_of(name), tmp_path / "output"

    requant("quantize", source, output, "--method", "rtn", "--engine", engine)

    # vllm-ascend's INT8 experts have no biases.
    floats = EXPERTS if (engine, name) == ("vllm-ascend", "gpt-oss") else set()
    assert quantized_kinds(servers[engine], twin, output) == QUANTIZED[name] - floats
    assert problems_of(output, engine) == []


@pytest.mark.parametrize("name", STACKED)
def test_float_layers_beside_quantized_ones(tmp_path, servers, release_of, name):
    (source, twin), output = release_of(name), tmp_path / "output"
    skips = ["--skip", "*.layers.1.*experts.*", "--skip", "*.self_attn.*"]

    requant("quantize", source, output, "--method", "rtn", "--engine", "vllm", *skips)

    assert quantized_kinds(servers["vllm"], twin, output) == QUANTIZED[name] - ATTENTION


@pytest.mark.parametrize("name", FOUR_BIT)
def test_conversion_of_a_4_bit_release(tmp_path, servers, release_of, name):
    (source, twin), output = release_of(name), tmp_path / "output"

    requant("convert", source, output, "--engine", "vllm")

    assert quantized_kinds(servers["vllm"], twin, output) == set()
