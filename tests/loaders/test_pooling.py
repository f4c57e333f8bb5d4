"""vLLM and vllm-ascend load an embedding model, as Qwen3-Embedding is released, by our command."""

import shlex

import pytest
import torch
from torch.nn.functional import cosine_similarity

from benchmarks.program import requant
from folders import edited_tensors
from models import CALIBRATION, PROMPT, load_model, write_model, write_samples

DEVICES = {"vllm": "A100", "vllm-ascend": "910B"}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The folder, and its final states. It has no head and no "model.", but a causal class."""
    folder = tmp_path_factory.mktemp("embedding")
    write_model(folder, "qwen3", "bf16")
    with torch.no_grad():
        states = load_model(folder).model(PROMPT[None]).last_hidden_state[0]
    with edited_tensors(folder) as tensors:
        del tensors["lm_head.weight"]
        for name in list(tensors):
            tensors[name.removeprefix("model.")] = tensors.pop(name)
    return folder, states


@pytest.mark.parametrize("scheme", ["w8a8", "w8a8-static"])
@pytest.mark.parametrize("method", ["smooth", "best"])
@pytest.mark.parametrize("engine", DEVICES)
def test_the_printed_command_gives_the_vectors(tmp_path, release, servers, engine, method, scheme):
    source, expected = release
    flags = [
        "--engine",
        "vllm",
        "--device",
        DEVICES[engine],
        "--method",
        method,
        "--scheme",
        scheme,
    ]
    text = write_samples(tmp_path / "text.jsonl", CALIBRATION)
    result = requant("quantize", source, tmp_path / "output", *flags, "--calib", text)
    command = shlex.split(result["serve_command"])
    runner = command[command.index("--runner") + 1]

    schemes, states = servers[engine].run(tmp_path / "output", PROMPT, runner=runner)

    assert scheme in schemes.values()
    assert "float" not in schemes.values()
    assert cosine_similarity(states, expected).median() > 0.998
