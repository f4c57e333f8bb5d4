"""`fit`'s figures for one device, against the model that vLLM builds for that device."""

import json
from importlib import import_module

import pytest

from benchmarks.program import requant
from families import FAMILIES, MIXTURE_VARIANTS
from releases import RELEASES, text_config_of
from releases_not_run import NOT_RUN
from server import Server

VARIANTS = FAMILIES | MIXTURE_VARIANTS | RELEASES | NOT_RUN
# The class of the text model, and how far the weights may differ: vLLM holds a few small tensors
# in F32 or by head, and Gemma 4's keys once more as values.
MODELS = {
    "deepseek-r1": ("DeepseekV3ForCausalLM", 0),
    "qwen3.5-moe": ("Qwen3_5MoeForCausalLM", 0.002),
    "minimax-m2": ("MiniMaxM2ForCausalLM", 0.002),
    "gemma4-moe": ("Gemma4ForCausalLM", 0.02),
    "llama4": ("Llama4ForCausalLM", 0),
}
# The sizes of tensor and data parallelism, and whether experts are dealt whole.
SPLITS = [(2, 1, False), (1, 2, False), (2, 2, False), (2, 2, True), (1, 3, True)]


def first_rank(*arguments):
    return import_module("ranks").first_rank(*arguments)


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    """A process of its own, as its groups are left claiming several ranks."""
    with Server("vllm", tmp_path_factory.mktemp("vllm")) as server:
        yield server


@pytest.mark.parametrize("split", SPLITS, ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_a_device_holds_what_fit_says(vllm, name, split, tmp_path):
    (architecture, tolerance), (tensor, data, deals_experts) = MODELS[name], split
    config = text_config_of(VARIANTS[name].config())
    config |= {"architectures": [architecture], "vocab_size": 1024, "dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = ["--tensor-parallel-size", str(tensor), "--data-parallel-size", str(data)]
    flags += ["--enable-expert-parallel"] * deals_experts

    option = requant("fit", tmp_path, "--device", "A100", *flags)["options"][1]
    weights, cache = vllm.submit(first_rank, tmp_path, *split).result()
    assert option["weight_bytes_per_device"] == pytest.approx(sum(weights.values()), rel=tolerance)
    assert (option["kv_bytes_per_token"], option["kv_bytes_per_sequence"]) == cache
