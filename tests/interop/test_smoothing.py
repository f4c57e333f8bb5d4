"""Smoothing keeps the model's function, and the statistics are those of PyTorch's activations."""

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.program import requant
from checkpoints import DTYPES, read_tensors
from families import FAMILIES, Text, divergence, write_fp8_twins, write_model
from formulas import GOALS, steps_from
from loading import load_model, logits_of

# Each place's producer and consumers. The statistics name it after its first consumer.
PLACES = {
    "input_layernorm": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attn.v_proj": ["self_attn.o_proj"],
    "post_attention_layernorm": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.up_proj": ["mlp.down_proj"],
}


class Calibrated:
    def __init__(self, folder, family, is_fp8):
        self.source = self.plain = write_model(folder / "source", FAMILIES[family], outliers=True)
        if is_fp8:
            self.source, self.plain = write_fp8_twins(self.source, folder)
        self.text = Text(folder / "text.jsonl", [150, 100, 60])
        self.path = folder / "statistics.safetensors"
        flags = ["--precision", "fp32", "--calib", *self.text.flags]  # As transformers computes.
        requant("calibrate", self.source, self.path, *flags)
        self.statistics = load_file(self.path)

    def quantize(self, output, scheme, *flags):
        """Naming the layers keeps any from being demoted."""
        flags = ["--stats", self.path, "--layer", f"*_proj={scheme}", *flags]
        requant("quantize", self.source, output, *flags)
        return output

    def folded(self, scheme):
        model = load_model(self.plain).requires_grad_(False)
        for number, layer in enumerate(model.model.layers):
            for producer, consumers in PLACES.items():
                divisors = self.statistics[f"model.layers.{number}.{consumers[0]}.divisors"]
                fold(layer, producer, consumers, divisors[GOALS[scheme]])
        return model


def fold(layer, producer, consumers, divisors):
    for consumer in consumers:
        layer.get_submodule(consumer).weight *= divisors
    if producer.endswith("v_proj"):  # The first query head of each group speaks for it.
        attention = layer.self_attn
        divisors = divisors.view(-1, attention.num_key_value_groups, attention.head_dim)[:, 0]
    for tensor in layer.get_submodule(producer).parameters():
        tensor /= divisors.reshape(-1, *[1] * (tensor.ndim - 1))


@pytest.fixture(scope="module", params=[*FAMILIES, "qwen3-fp8"])
def calibrated(request, tmp_path_factory):
    family = request.param.removesuffix("-fp8")
    return Calibrated(tmp_path_factory.mktemp(family), family, family != request.param)


@pytest.mark.parametrize("scheme", GOALS)
def test_folding_leaves_the_logits(calibrated, scheme):
    tokens = calibrated.text.samples[0]
    plain, folded = load_model(calibrated.plain), calibrated.folded(scheme)
    expected = logits_of(plain, tokens)

    error = (logits_of(folded, tokens) - expected).norm() / expected.norm()

    print(f"logits move by {error:.1e}")
    assert error < 2e-5
    for name, weight in plain.named_parameters():
        if name.endswith(("q_proj.weight", "down_proj.weight")):
            assert not torch.allclose(weight, folded.get_parameter(name), rtol=0.1), name


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("scheme", GOALS)
def test_quantize_writes_the_folded_tensors(tmp_path, calibrated, scheme, dtype):
    written = read_tensors(calibrated.quantize(tmp_path / "output", scheme, "--dtype", dtype))

    for name, tensor in calibrated.folded(scheme).named_parameters():
        if name.endswith("_proj.weight"):
            assert steps_from(tensor, written, name).max() < 0.501, name
        elif name.endswith("v_proj.bias"):  # Dividing, and multiplying by the inverse, can differ.
            step = torch.finfo(DTYPES[dtype]).eps
            torch.testing.assert_close(written[name].float(), tensor, rtol=0.501 * step, atol=6e-8)
        else:
            assert torch.equal(written[name], tensor.to(DTYPES[dtype])), name
        if name.endswith("norm.weight"):  # No consumer would make up for rounding these.
            torch.testing.assert_close(written[name].float(), tensor, rtol=3e-7, atol=0)


def test_float_layers_are_folded_too(tmp_path, calibrated):
    """Of v and up only the rows: the other readers of their inputs are float as well."""
    skips = ["--skip", "*.v_proj", "--skip", "*.up_proj"]
    written = read_tensors(calibrated.quantize(tmp_path / "output", "w8a8", *skips))
    model = load_model(calibrated.plain).requires_grad_(False)
    for number, layer in enumerate(model.model.layers):
        for producer in ("self_attn.v_proj", "mlp.up_proj"):
            key = f"model.layers.{number}.{PLACES[producer][0]}.divisors"
            fold(layer, producer, PLACES[producer], calibrated.statistics[key][0])

    for name, tensor in model.named_parameters():
        if written[name].is_floating_point():
            torch.testing.assert_close(written[name].float(), tensor, rtol=2**-8, atol=0)


def test_static_grids_span_the_inputs(tmp_path, calibrated):
    written = read_tensors(calibrated.quantize(tmp_path / "output", "w8a8-static"))
    model, inputs = calibrated.folded("w8a8-static"), {}
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            seen = inputs[name] = []
            module.register_forward_pre_hook(lambda _, x, seen=seen: seen.append(x[0].flatten()))
    for sample in calibrated.text.samples:
        logits_of(model, sample)
    # Calibration also runs some of the text's tokens alone, as if each began a request.
    logits_of(model, torch.cat(calibrated.text.samples, dim=1).unique()[:, None])

    for name, seen in inputs.items():
        scale, zero = (written[f"{name}.input_{part}"].float() for part in ("scale", "zero_point"))
        trim = 0.8 if name.endswith("o_proj") else 1  # Its range may be narrowed this far.
        in_text, in_all = trim * torch.cat(seen[:-1]) / scale + zero, torch.cat(seen) / scale + zero
        assert -130 < in_text.min() < in_text.max() < 129, name
        assert in_all.min() < -126 < 125 < in_all.max(), name


def test_smoothing_beats_rounding(tmp_path, calibrated):
    requant("quantize", calibrated.source, tmp_path / "rtn", "--method", "rtn")
    calibrated.quantize(tmp_path / "smooth", "w8a8")
    reference, samples = load_model(calibrated.plain), Text(tmp_path / "t.jsonl", [128]).samples

    rtn, smooth = (
        divergence(reference, load_model(tmp_path / name), samples)[0] for name in ("rtn", "smooth")
    )

    print(f"KL {smooth:.5f} smoothed, {rtn:.5f} rounded")
    assert smooth < rtn / 40
