"""msModelSlim's folders as sources of convert, eval and quantize."""

import pytest
import torch

from benchmarks.program import requant
from cases import REQUESTS, max_error
from folders import CONFIG, DESCRIPTION, read_json, read_tensors
from models import DTYPES, PROMPT, load_model, logits_of, write_samples
from references import REFERENCES
from simulation import dequantize, int8_layers, row_scales, simulate

DENSE = [reference for reference in REFERENCES if reference.model != "qwen3-moe"]


@pytest.mark.parametrize("reference", REFERENCES, ids=str)
def test_convert(tmp_path, reference, reference_of, source_of):
    folder, output = reference_of(reference), tmp_path / "output"
    expected = read_tensors(source_of(reference.model, reference.dtype))
    for module, parts in int8_layers(read_tensors(folder)).items():
        expected[f"{module}.weight"] = dequantize(parts).to(DTYPES[reference.dtype])

    requant("convert", folder, output)

    actual = read_tensors(output)
    if "lm_head.weight" not in expected:  # msModelSlim stores a copy of a tied head.
        expected["lm_head.weight"] = expected["model.embed_tokens.weight"]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert read_json(output, CONFIG) == read_json(
        source_of(reference.model, reference.dtype), CONFIG
    )
    assert not any(output.glob(DESCRIPTION))


@pytest.mark.parametrize("reference", DENSE, ids=str)
def test_eval(tmp_path, reference, reference_of, source_of):
    source, folder = source_of(reference.model, reference.dtype), reference_of(reference)
    text = write_samples(tmp_path / "text.jsonl", PROMPT[None])
    exact, rounded = (
        logits_of(model)[:-1].double().log_softmax(-1)
        for model in (load_model(source), simulate(source, folder))
    )

    score = requant("eval", source, folder, "--text", text)["models"][1]

    kl = (exact.exp() * (exact - rounded)).sum(-1).mean()
    perplexity = torch.nn.functional.nll_loss(rounded, PROMPT[1:]).exp()
    # msModelSlim rounds deq_scale and quant_bias coarsely, and eval works from the float scales.
    noise = 0.1 if reference.scheme in ("w8a8-static", "mixed") else 0.02
    assert score["kl"] == pytest.approx(float(kl), rel=noise)
    assert score["perplexity"] == pytest.approx(float(perplexity), rel=noise / 20)


@pytest.mark.parametrize("reference", REFERENCES, ids=str)
def test_repack_keeps_the_codes(tmp_path, reference, reference_of):
    folder, output = reference_of(reference), tmp_path / "output"
    other = "ascend" if reference.writer == "legacy" else "ascend-legacy"
    flags = ["--engine", "vllm"] if reference.scheme == "mixed" else ["--format", other]

    requant("quantize", folder, output, *flags)

    ours, theirs = (int8_layers(read_tensors(path)) for path in (output, folder))
    assert ours.keys() == theirs.keys()
    epsilon = torch.finfo(DTYPES[reference.dtype]).eps
    for module, parts in theirs.items():
        assert torch.equal(ours[module]["weight"], parts["weight"]), module
        torch.testing.assert_close(
            row_scales(ours[module]), row_scales(parts), rtol=epsilon, atol=0
        )
        if "input_scale" in parts:
            assert ours[module]["input_scale"].item() == parts["input_scale"].item()


@pytest.mark.parametrize("reference", [r for r in REFERENCES if r.writer != "classic"], ids=str)
def test_repack_is_served_by_vllm(tmp_path, reference, reference_of, servers, error_of):
    requant("quantize", reference_of(reference), tmp_path / "output", "--engine", "vllm")

    schemes, logits = servers["vllm"].run(tmp_path / "output", PROMPT)

    assert REQUESTS[reference.scheme].unintended(schemes) == {}
    assert error_of(logits, reference) < max_error(schemes)
