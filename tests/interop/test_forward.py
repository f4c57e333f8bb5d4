"""`requant eval` measures what transformers does in F32."""

import pytest
import torch

from checkpoints import read_config, read_tensors, write_source
from families import (
    FAMILIES,
    VARIANTS,
    Text,
    Variant,
    divergence,
    perplexity,
    write_fp8_twins,
    write_model,
)
from loading import load_model

# Far inside the 0.1% that we promise: on random text, errors in the logits mostly average out.
TOLERANCE = 2e-5


@pytest.fixture
def text(tmp_path):
    """Attention takes 128 queries at a time."""
    return Text(tmp_path / "text.jsonl", [300, 2, 129, 40])


def assert_same_perplexity(folder, text, reference=None):
    expected = perplexity(load_model(reference or folder), text.samples)
    (result,) = text.evaluate(folder)
    print(f"perplexity is off by {result['perplexity'] / expected - 1:.1e}")
    assert result["perplexity"] == pytest.approx(expected, rel=TOLERANCE)


@pytest.mark.parametrize("spelling", [4, 5])
@pytest.mark.parametrize("variant", VARIANTS)
def test_perplexity(tmp_path, text, variant, spelling):
    folder = write_model(tmp_path / "source", VARIANTS[variant], spelling=spelling)

    assert_same_perplexity(folder, text)


@pytest.mark.parametrize("lengths", [[1100], [500, 400, 200], [2400, 900, 900, 900]], ids=str)
def test_long_batches(tmp_path, lengths):
    """Products take 1,152 tokens at a time, and a batch is 2,304 unless one sample is longer."""
    folder = write_model(tmp_path / "source", FAMILIES["llama"])

    assert_same_perplexity(folder, Text(tmp_path / "text.jsonl", lengths))


@pytest.mark.parametrize("inner", [160, 4500])
def test_block_fp8_source(tmp_path, text, inner):
    """The wider one takes several tiles on both axes."""
    settings = {"hidden_size": 192, "intermediate_size": inner, "mlp_bias": True}
    source = write_model(tmp_path / "source", Variant("llama", settings))
    fp8, decoded = write_fp8_twins(source, tmp_path)

    assert_same_perplexity(fp8, text, reference=decoded)


def test_kl_and_top1(tmp_path, text):
    source = write_model(tmp_path / "source", FAMILIES["qwen2"])
    others = []
    for noise in (0.01, 0.1):
        tensors = {
            n: t * (1 + noise * torch.randn_like(t)) for n, t in read_tensors(source).items()
        }
        others.append(write_source(tmp_path / f"noise{noise}", read_config(source), tensors))

    first, *results = text.evaluate(source, *others)

    assert (first["kl"], first["top1"]) == (0, 1)
    for folder, result in zip(others, results, strict=True):
        kl, top1 = divergence(load_model(source), load_model(folder), text.samples)
        print(f"KL {result['kl']:.7f} for {kl:.7f}; top-1 {result['top1']:.4f} for {top1:.4f}")
        assert result["kl"] == pytest.approx(kl, rel=1e-3)
        assert result["top1"] == pytest.approx(top1, abs=0.003)  # One near tie.
        assert top1 < 0.99
