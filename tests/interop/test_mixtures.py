"""Mixtures of experts run, are smoothed and are quantized as transformers would have them."""

import re

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.program import requant
from checkpoints import assert_same_bytes, read_tensors, write_source
from families import (
    MIXTURE_VARIANTS,
    MIXTURES,
    ROUTER_BIAS,
    Text,
    divergence,
    known_to_transformers,
    loadable,
    perplexity,
    write_fp8_twins,
    write_model,
)
from formulas import GOALS, steps_from
from loading import load_model, load_with_separate_experts, logits_of

SCHEMES = ["w8a8", "w8a8-static"]
ALWAYS_FLOAT = r"lm_head|.*(norm|\.embed_tokens|[._]gate|\.moe_statics|\.kv_b_proj)"


def assert_same_perplexity(tmp_path, folder, reference, lengths=(150, 2, 40)):
    text = Text(tmp_path / "text.jsonl", lengths)
    expected = perplexity(load_model(loadable(reference)), text.samples)
    (result,) = text.evaluate(folder)
    print(f"perplexity is off by {result['perplexity'] / expected - 1:.1e}")
    assert result["perplexity"] == pytest.approx(expected, rel=2e-5)


@pytest.mark.parametrize("variant", MIXTURE_VARIANTS)
def test_perplexity(tmp_path, variant):
    source = write_model(tmp_path / "source", MIXTURE_VARIANTS[variant])

    assert_same_perplexity(tmp_path, source, source)


@pytest.mark.parametrize("family", [name for name in MIXTURES if name != "kimi-k2"])
def test_perplexity_from_fused_tensors(tmp_path, family):
    source = write_model(tmp_path / "source", MIXTURES[family], spelling=5, fused=True)
    assert any(tensor.ndim == 3 for tensor in read_tensors(source).values())

    assert_same_perplexity(tmp_path, source, source)


def test_perplexity_from_block_fp8(tmp_path):
    variant = MIXTURES["deepseek-r1"].changed(hidden_size=192, moe_intermediate_size=136)
    fp8, decoded = write_fp8_twins(write_model(tmp_path / "source", variant), tmp_path)

    assert_same_perplexity(tmp_path, fp8, decoded)


def test_an_expert_with_more_tokens_than_a_batch(tmp_path):
    variant = MIXTURES["glm-air"].changed(
        num_hidden_layers=2, n_routed_experts=2, num_experts_per_tok=2
    )
    source = write_model(tmp_path / "source", variant)

    assert_same_perplexity(tmp_path, source, source, [200] * 13)


def links_of(first):
    """The producer of a place, and a regex for its consumers, from its name in the statistics."""
    layer, part = re.fullmatch(r"(model\.layers\.\d+)\.(.*)", first).groups()
    if part in ("self_attn.q_proj", "self_attn.q_a_proj"):
        return f"{layer}.input_layernorm", rf"{layer}\.self_attn\.(q|k|v|q_a|kv_a)_proj.*"
    if part.endswith(("gate_proj", "w1")):
        return f"{layer}.post_attention_layernorm", rf"{layer}\..*(gate|gate_proj|up_proj|w1|w3)"
    producers = {
        "q_b_proj": "q_a_layernorm",
        "o_proj": "v_proj",
        "down_proj": "up_proj",
        "w2": "w3",
    }
    parent, leaf = first.rsplit(".", 1)
    return f"{parent}.{producers[leaf]}", first


def fold(tensors, config, first, divisors):
    producer, consumers = links_of(first)
    for name in tensors:
        if re.fullmatch(rf"({consumers})\.weight", name):
            tensors[name] *= divisors
    if producer.endswith("v_proj") and "kv_lora_rank" in config:
        producer = producer.replace("v_proj", "kv_b_proj")
        values = divisors.view(-1, config["v_head_dim"])
        divisors = torch.cat([torch.ones(len(values), config["qk_nope_head_dim"]), values], dim=1)
    elif producer.endswith("v_proj"):
        group = config["num_attention_heads"] // config["num_key_value_heads"]
        divisors = divisors.view(config["num_key_value_heads"], group, -1)[:, 0]
    for name in tensors.keys() & {f"{producer}.weight", f"{producer}.bias"}:
        tensors[name] /= divisors.reshape(-1, *[1] * (tensors[name].ndim - 1))


class Calibrated:
    def __init__(self, folder, family, is_fp8):
        self.folder, self.variant = folder, MIXTURES[family]
        self.source = self.plain = write_model(folder / "source", self.variant, outliers=True)
        if is_fp8:
            self.source, self.plain = write_fp8_twins(self.source, folder)
        self.text = Text(folder / "text.jsonl", [150, 120, 100])
        self.path = folder / "statistics.safetensors"
        requant("calibrate", self.source, self.path, "--calib", *self.text.flags)
        for scheme in SCHEMES:
            flags = ["--stats", self.path, "--scheme", scheme]
            requant("quantize", self.source, folder / scheme, *flags)
        self.reference = load_model(loadable(self.plain))

    def folded(self, scheme):
        """Only attention is ever static."""
        tensors = {name: tensor.float() for name, tensor in read_tensors(self.plain).items()}
        for name, divisors in load_file(self.path).items():
            if name.endswith(".divisors"):
                goal = GOALS[scheme if "self_attn" in name else "w8a8"]
                fold(tensors, self.variant.config(), name.removesuffix(".divisors"), divisors[goal])
        return tensors


@pytest.fixture(scope="module", params=[*MIXTURES, "deepseek-r1-fp8"])
def calibrated(request, tmp_path_factory):
    family = request.param.removesuffix("-fp8")
    return Calibrated(tmp_path_factory.mktemp(family), family, family != request.param)


def logits_and_choices(model, tokens):
    choices = []
    hooks = [
        module.register_forward_pre_hook(lambda _, inputs: choices.append(inputs[1].sort().values))
        for name, module in model.named_modules()
        if name.endswith(".experts")
    ]
    logits = logits_of(model, tokens)
    for hook in hooks:
        hook.remove()
    return logits, torch.stack(choices)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_folding_leaves_the_logits_and_the_choices(tmp_path, calibrated, scheme):
    tensors, tokens = calibrated.folded(scheme), calibrated.text.samples[0]
    config = known_to_transformers(calibrated.variant.config())
    folded = load_model(write_source(tmp_path / "folded", config, tensors))
    expected, expected_choices = logits_and_choices(calibrated.reference, tokens)

    logits, choices = logits_and_choices(folded, tokens)

    error = (logits - expected).norm() / expected.norm()
    print(f"logits move by {error:.1e}")
    assert error < 5e-5
    assert torch.equal(choices, expected_choices)
    for name, weight in read_tensors(calibrated.plain).items():
        if name.endswith("gate.weight"):
            assert not torch.allclose(weight.float(), tensors[name], rtol=0.1), name


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantize_writes_the_folded_tensors(calibrated, scheme):
    written, source = read_tensors(calibrated.folder / scheme), read_tensors(calibrated.source)

    for name, tensor in calibrated.folded(scheme).items():
        module, leaf = name.rsplit(".", 1)
        if leaf == "weight" and not re.fullmatch(ALWAYS_FLOAT, module):
            assert steps_from(tensor, written, name).max() < 0.501, name
            is_static = scheme == "w8a8-static" and "self_attn" in name
            assert (f"{module}.input_scale" in written) == is_static, name
        else:
            dtype = torch.float32 if source[name].dtype == torch.float32 else torch.bfloat16
            assert written[name].dtype == dtype, name
            is_exact = dtype == torch.float32 or module.endswith("norm")
            rounding = 3e-7 if is_exact else 2**-8
            assert torch.allclose(written[name].float(), tensor, rtol=rounding, atol=0), name
        if leaf == ROUTER_BIAS:
            assert written[name].dtype == torch.float32


def test_fused_tensors_give_the_same_output(tmp_path):
    for name in ("fused", "separate"):
        variant, text = MIXTURES["deepseek-r1"], Text(tmp_path / "text.jsonl", [200])
        source = write_model(tmp_path / name, variant, outliers=True, fused=name == "fused")
        requant("quantize", source, tmp_path / f"{name}-out", "--calib", *text.flags)

    assert_same_bytes(read_tensors(tmp_path / "fused-out"), read_tensors(tmp_path / "separate-out"))


def test_outputs_run_and_smoothing_beats_rounding(tmp_path, calibrated):
    requant("quantize", calibrated.source, tmp_path / "rtn", "--method", "rtn")
    folders = [tmp_path / "rtn", *(calibrated.folder / scheme for scheme in SCHEMES)]
    text = Text(tmp_path / "text.jsonl", [128] * 16)

    models = (load_with_separate_experts(loadable(folder)) for folder in folders)
    rtn, *smooth = (divergence(calibrated.reference, model, text.samples)[0] for model in models)
    _, *simulated = (result["kl"] for result in text.evaluate(calibrated.source, *folders))

    print(f"KL {rtn:.4f} rounded, {smooth[0]:.4f} dynamic, {smooth[1]:.4f} static; {simulated}")
    assert max(smooth) < rtn / 6
    assert simulated[0] == pytest.approx(rtn, rel=0.07)
    # With so little error left, the few tokens that change experts make up much of the mean.
    assert simulated[1:] == pytest.approx(smooth, rel=0.3)
