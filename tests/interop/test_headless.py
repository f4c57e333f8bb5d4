"""Embedding models and classifiers keep their outputs, as transformers computes them."""

import json

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

from benchmarks.program import requant
from checkpoints import read_config
from families import FAMILIES, Text, add_outliers, randomize

# The class, and the output that is compared.
KINDS = {
    "embedding": (AutoModel, "last_hidden_state"),
    "sequence": (AutoModelForSequenceClassification, "logits"),
    "token": (AutoModelForTokenClassification, "logits"),
}


def write_headless(folder, kind, tied):
    settings = {"tie_word_embeddings": tied, "num_labels": 16, "pad_token_id": 0}
    config = AutoConfig.for_model(**FAMILIES["qwen3"].changed(**settings).config())
    model = KINDS[kind][0].from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        randomize(name, parameter.data)
        add_outliers(name, parameter.data)
    model.save_pretrained(folder)
    if kind == "embedding":  # As Qwen3-Embedding is released.
        released = read_config(folder) | {"architectures": ["Qwen3ForCausalLM"]}
        (folder / "config.json").write_text(json.dumps(released))
    return folder


def outputs_of(folder, kind, tokens):
    loader, output = KINDS[kind]
    model, report = loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    with torch.no_grad():
        return model(tokens, use_cache=False)[output]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_calibration_keeps_the_outputs(tmp_path, kind, tied):
    source = write_headless(tmp_path / "source", kind, tied)
    text = Text(tmp_path / "text.jsonl", [150, 120, 100])
    tokens = torch.cat(Text(tmp_path / "unseen.jsonl", [32] * 8).samples)
    expected, errors = outputs_of(source, kind, tokens), {}

    for method in ("rtn", "smooth", "best"):
        output = tmp_path / method
        requant("quantize", source, output, "--method", method, "--calib", *text.flags)
        assert requant("verify", output)["ok"]
        errors[method] = (outputs_of(output, kind, tokens) - expected).norm() / expected.norm()

    print(errors)
    assert max(errors["smooth"], errors["best"]) < min(0.05, errors["rtn"] / 2)
