"""The effects that calibration estimates are those that PyTorch finds by rounding each group."""

import torch
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.maker import projections_of
from benchmarks.models import logits_of
from benchmarks.program import requant
from benchmarks.samples import write_samples

SUFFIX = ".sensitivity"
TEXT_GAIN, PLAIN_TEXT_WEIGHTS = 0, 3  # Their places, by docs/formats.md.
RELATIVE_ERROR = 0.05


def uneven_model():
    """Its blocks add very different amounts to the stream."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=300, num_hidden_layers=4, initializer_range=0.08, **sizes)
    model = LlamaForCausalLM(config).requires_grad_(False).eval()
    for name, weight in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight *= 10 ** -(1.5 * torch.rand(()))
    return model


def kl_with_wrong_weights(model, group, tokens):
    exact = logits_of(model, tokens).log_softmax(-1)
    weights = [model.get_submodule(name).weight for name in projections_of(group)]
    noises = [RELATIVE_ERROR * weight.std() * torch.randn_like(weight) for weight in weights]
    for weight, noise in zip(weights, noises, strict=True):
        weight += noise
    wrong = logits_of(model, tokens).log_softmax(-1)
    for weight, noise in zip(weights, noises, strict=True):
        weight -= noise
    return (exact.exp() * (exact - wrong)).sum(-1)[:, 1:].mean()


def test_each_effect_is_near_that_of_wrong_weights(tmp_path):
    model, tokens = uneven_model(), torch.randint(300, (64, 32))
    model.save_pretrained(tmp_path / "source")
    text = write_samples(tmp_path / "text.jsonl", tokens.tolist())
    flags = "--calib", text, "--samples", "64", "--for-max-size"

    requant("calibrate", tmp_path / "source", tmp_path / "stats", *flags)

    found = {k: v for k, v in load_file(tmp_path / "stats").items() if k.endswith(SUFFIX)}
    estimated = torch.stack([v[TEXT_GAIN] * v[PLAIN_TEXT_WEIGHTS] for v in found.values()])
    true = torch.stack([kl_with_wrong_weights(model, k[: -len(SUFFIX)], tokens) for k in found])
    ratios = estimated * RELATIVE_ERROR**2 / true
    assert len(found) == 16
    assert true.max() > 30 * true.min()
    assert ratios.min() > 1 / 3, ratios
    assert ratios.max() < 2, ratios
