"""`requant verify` passes the folders that llm-compressor writes."""

import pytest
import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerFast

from benchmarks.program import requant
from checkpoints import read_tensors
from loading import load_model, load_with_separate_experts
from test_experts import DEEPSEEK, QWEN, write_random_model
from test_llmcompressor_sources import RECIPES, int8, write_quantized_llama


def assert_passes(folder):
    for flags in ([], ["--engine", "vllm"]):
        result = requant("verify", folder, *flags)
        assert (result["ok"], result["problems"]) == (True, [])


@pytest.mark.parametrize("recipe", RECIPES)
def test_dense(tmp_path, recipe):
    write_quantized_llama(tmp_path / "peer", RECIPES[recipe])

    assert_passes(tmp_path / "peer")


@pytest.mark.parametrize("symmetric", [True, False])
def test_static(tmp_path, symmetric):
    write_quantized_llama(tmp_path / "dynamic", RECIPES["W8A8"])
    recipe = int8(strategy="channel")
    inputs = {"num_bits": 8, "type": "int", "strategy": "tensor", "symmetric": symmetric}
    recipe["config_groups"]["group_0"]["input_activations"] = inputs
    model = load_model(tmp_path / "original", dtype="auto")
    samples = DataLoader([{"input_ids": torch.arange(64)}])
    modifier = QuantizationModifier(ignore=["lm_head"], **recipe)
    # The peer demands a tokenizer even for ready tokens.
    unused = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(WordLevel()))
    oneshot(model=model, recipe=modifier, dataset=samples, processor=unused, pipeline="basic")
    model.save_pretrained(tmp_path / "peer", save_compressed=True)
    assert any(name.endswith("input_scale") for name in read_tensors(tmp_path / "peer"))

    assert_passes(tmp_path / "peer")


@pytest.mark.parametrize("config", [QWEN, DEEPSEEK], ids=["qwen", "deepseek"])
def test_experts(tmp_path, config):
    write_random_model(tmp_path / "original", config, fused=False)
    model = load_with_separate_experts(tmp_path / "original").bfloat16()
    modifier = QuantizationModifier(scheme="W8A8", ignore=["lm_head", r"re:.*\.mlp\.gate$"])
    oneshot(model=model, recipe=modifier)
    model.save_pretrained(tmp_path / "peer", save_compressed=True)
    assert any(".experts." in name and "scale" in name for name in read_tensors(tmp_path / "peer"))

    assert_passes(tmp_path / "peer")
