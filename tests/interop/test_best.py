"""`--method best` keeps the model's function, and rounds it better than the other methods."""

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cosine_similarity, linear

from benchmarks.program import requant
from checkpoints import assert_same_bytes, read_config, read_tensors, write_source
from families import (
    FAMILIES,
    MIXTURES,
    TIED,
    Text,
    divergence,
    known_to_transformers,
    loadable,
    without_ties,
    write_fp8_twins,
    write_model,
)
from formulas import codes_of
from loading import load_model, load_with_separate_experts, logits_of

LLAMA, R1 = FAMILIES["llama"], without_ties(MIXTURES["deepseek-r1"])
# Unless they say otherwise, hidden sizes are 3 * 32, and heads have 16, 20, 24 or 32 values.
MODELS = {
    **FAMILIES,
    **{name: without_ties(variant) for name, variant in MIXTURES.items()},
    "llama-128": LLAMA.changed(hidden_size=128, num_attention_heads=4),
    "qwen3-odd": FAMILIES["qwen3"].changed(hidden_size=105, head_dim=10),
    "deepseek-biases": R1.changed(attention_bias=True, **TIED),
}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# Some layer must be quantized. This one is made all zeros, so that it adds no error.
IDLE = "model.layers.0.mlp.down_proj"
IDLE_BESIDE_EXPERTS = "model.layers.0.self_attn.o_proj"


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return Text(tmp_path_factory.mktemp("text") / "text.jsonl", [150, 120, 100])


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    return Text(tmp_path_factory.mktemp("text") / "text.jsonl", [128, 128]).samples


def quantize(source, name, text, *flags, method="best"):
    output = source.with_name(name)
    requant("quantize", source, output, "--method", method, "--calib", *text.flags, *flags)
    return output


def changed(source, tensors):
    folder = source.with_name(f"{source.name}-changed")
    return write_source(folder, read_config(source), read_tensors(source) | tensors)


def with_idle_layer(source):
    """The copy, and the layer."""
    tensors = read_tensors(source)
    idle = IDLE if f"{IDLE}.weight" in tensors else IDLE_BESIDE_EXPERTS
    return changed(source, {f"{idle}.weight": torch.zeros_like(tensors[f"{idle}.weight"])}), idle


def transform(source, idle, text):
    """The config and tensors that the rotations alone give."""
    flags = ["--dtype", "fp16", "--skip", f"re:(?!{idle}$).*(_proj.*|w[123])"]
    output = quantize(source, "transformed", text, *flags)
    config, tensors = read_config(output), read_tensors(output)
    del config["quantization_config"], tensors[f"{idle}.weight_scale"]
    assert not tensors[f"{idle}.weight"].any()
    tensors[f"{idle}.weight"] = tensors[f"{idle}.weight"].half()
    return known_to_transformers(config), tensors


def assert_same_function(source, config, tensors, unseen):
    """The logits move no further than noise of the size of FP16's rounding would move them."""
    reference, tokens = load_model(loadable(source)), torch.cat(unseen)
    expected = logits_of(reference, tokens)
    for parameter in reference.parameters():
        parameter.data *= 1 + torch.empty_like(parameter).uniform_(-(2**-11), 2**-11)
    model = load_model(write_source(source.with_name("float"), config, tensors))

    noise, error = ((logits_of(each, tokens) - expected).norm() for each in (reference, model))

    print(f"logits move by {error / expected.norm():.1e}, which is {error / noise:.2f} of noise")
    assert error < 1.5 * noise


def is_turned(before, after):
    """Rescaling rows or columns would keep every sign."""
    return (
        cosine_similarity(before.sign().flatten().float(), after.sign().flatten().float(), 0) < 0.8
    )


@pytest.mark.parametrize("model", MODELS)
def test_rotations_keep_the_logits(tmp_path, text, unseen, model):
    source, idle = with_idle_layer(write_model(tmp_path / "source", MODELS[model]))

    config, tensors = transform(source, idle, text)

    assert_same_function(source, config, tensors, unseen)
    assert config["tie_word_embeddings"] is False
    assert HEAD in tensors
    for name, tensor in read_tensors(source).items():
        if name.endswith(".weight") and tensor.ndim == 2 and tensor.any():
            assert is_turned(tensor, tensors[name]), name


def test_rotations_keep_the_logits_of_block_fp8(tmp_path, text, unseen):
    source = write_model(tmp_path / "source", R1.changed(hidden_size=192))
    fp8, decoded = (with_idle_layer(twin)[0] for twin in write_fp8_twins(source, tmp_path))

    assert_same_function(decoded, *transform(fp8, IDLE, text), unseen)


# Tensors that requant does not run, and what it still turns when they are there.
VALUES = ("v_proj.weight", "o_proj.weight")
LATENTS = ("q_a_proj.weight", "q_b_proj.weight", "kv_b_proj.weight", "o_proj.weight")
STRAYS = {
    "qwen3": ("visual.merger.weight", VALUES),
    "ernie": ("model.mtp_linear_proj.0.weight", VALUES),
    "glm-air": ("model.layers.3.eh_proj.weight", VALUES),
    "deepseek-biases": ("model.layers.3.eh_proj.weight", LATENTS),
}


@pytest.mark.parametrize("model", STRAYS)
def test_beside_a_tensor_that_is_not_run_the_stream_stays(tmp_path, text, unseen, model):
    stray, turned = STRAYS[model]
    source, idle = with_idle_layer(write_model(tmp_path / "source", MODELS[model]))
    weight = torch.randn(96, 192).half()

    config, tensors = transform(changed(source, {stray: weight}), idle, text)

    assert torch.equal(tensors.pop(stray), weight)
    assert_same_function(source, config, tensors, unseen)
    assert config["tie_word_embeddings"] == MODELS[model].config()["tie_word_embeddings"]
    before = read_tensors(source)
    assert tensors.keys() == before.keys()
    for name in (EMBEDDING, "model.norm.weight"):  # A prediction layer shares these.
        assert torch.equal(tensors[name], before[name].half())
    for name, tensor in before.items():
        if name.endswith(".weight") and tensor.any():
            assert is_turned(tensor, tensors[name]) == name.endswith(turned), name


def test_fused_tensors_give_the_same_output(tmp_path, text):
    variant = MIXTURES["deepseek-r1"]
    sources = (write_model(tmp_path / f"{fused}", variant, fused=fused) for fused in (True, False))
    skip = ["--skip", "*.1.mlp.experts.*"]

    outputs = (quantize(source, f"{source.name}-out", text, *skip) for source in sources)

    assert_same_bytes(*map(read_tensors, outputs))


def divergences(source, methods, text, unseen, *flags):
    has_experts = any(".experts." in name for name in read_tensors(source))
    load = load_with_separate_experts if has_experts else load_model
    reference = load_model(loadable(source))
    outputs = (quantize(source, each, text, "--force", *flags, method=each) for each in methods)
    found = [divergence(reference, load(loadable(output)), unseen)[0] for output in outputs]
    print("KL", *(f"{each} {kl:.6f}" for each, kl in zip(methods, found, strict=True)))
    return found


@pytest.mark.parametrize(
    ("model", "scheme"),
    [
        *((family, "w8a8") for family in [*FAMILIES, "ernie", "glm-air", "deepseek-v2-lite"]),
        *((family, "w8a8-static") for family in ["llama", "qwen3-moe", "deepseek-biases"]),
        ("qwen2", "w8a16"),
        ("mixtral", "w8a8"),
        ("qwen2-moe", "w8a8"),
    ],
)
def test_best_beats_rounding_of_outliers(tmp_path, text, unseen, model, scheme):
    source = write_model(tmp_path / "source", MODELS[model], outliers=True)

    best, rtn = divergences(source, ["best", "rtn"], text, unseen, "--scheme", scheme)

    assert best < rtn / 25


def test_fp8_is_only_rounded(tmp_path, text, unseen):
    """Floats lose nothing to outliers, so there is nothing to gain."""
    source = write_model(tmp_path / "source", MODELS["qwen3"], outliers=True)

    best, rtn = divergences(source, ["best", "rtn"], text, unseen, "--scheme", "fp8")

    assert best == pytest.approx(rtn, rel=1e-4)


@pytest.fixture(scope="module")
def lifelike(tmp_path_factory):
    """As in trained models, a few directions of the stream hold most of it."""
    source = write_model(tmp_path_factory.mktemp("lifelike") / "source", LLAMA)
    spectrum = 64 / (1 + torch.randperm(96, generator=torch.Generator().manual_seed(0)))
    embedding = read_tensors(source)[EMBEDDING] * spectrum
    return changed(source, {EMBEDDING: embedding.bfloat16()})


@pytest.mark.parametrize("scheme", ["w8a8", "w8a16"])
def test_best_beats_smoothing(lifelike, text, unseen, scheme):
    """With static scales, the few inputs that are clipped decide, and either method may win."""
    flags = ["--layer", f"*_proj={scheme}"]

    best, smooth = divergences(lifelike, ["best", "smooth"], text, unseen, *flags)

    assert best < 0.9 * smooth


def inputs_of(model, module, samples):
    seen = []
    hook = model.get_submodule(module).register_forward_pre_hook(lambda _, x: seen.append(x[0][0]))
    for sample in samples:
        logits_of(model, sample)
    hook.remove()
    return torch.cat(seen)


def test_gptq_beats_nearest_rounding(tmp_path, lifelike, text, unseen):
    source, idle = with_idle_layer(lifelike)
    turned = load_model(write_source(tmp_path / "float", *transform(source, idle, text)))
    output = quantize(source, "gptq", text)
    written = read_tensors(output)
    statistics = load_file(output / ".requant" / "statistics.safetensors")

    for leaf in ("self_attn.q_proj", "self_attn.o_proj", "mlp.gate_proj", "mlp.down_proj"):
        module = f"model.layers.1.{leaf}"
        divisors = statistics[f"{module}.divisors"][0]
        x = inputs_of(turned, module, unseen) / divisors
        weight = turned.get_submodule(module).weight.detach() * divisors
        codes, scale = written[f"{module}.weight"], written[f"{module}.weight_scale"].float()
        nearest = (weight / scale).round().clamp(-127, 127)

        gptq, plain = (linear(x, each * scale - weight).square().sum() for each in (codes, nearest))

        print(f"{leaf}: {gptq / plain:.2f} of the error")
        assert gptq < 0.7 * plain, leaf


def assert_static_arithmetic(ascend, plain, module):
    """The device's integer formula gives what the float one does, within half a step."""
    weight, scale = plain[f"{module}.weight"].double(), plain[f"{module}.weight_scale"].double()
    x = torch.randint(-128, 128, (8, weight.shape[1])).double()
    values = (x - plain[f"{module}.input_zero_point"]) * plain[f"{module}.input_scale"]
    no_bias = torch.zeros(len(weight))
    stored, steps = ascend.get(f"{module}.bias", no_bias), ascend[f"{module}.deq_scale"]
    bias, wanted = stored.double(), plain.get(f"{module}.bias", no_bias).double()
    steps = steps.int().view(torch.float32) if steps.dtype == torch.int64 else steps
    torch.testing.assert_close(bias, wanted, rtol=2**-8, atol=1e-7)

    found = (linear(x, weight) + ascend[f"{module}.quant_bias"]) * steps
    allowed = 0.51 * steps + 2**-8 * bias.abs() * (stored.dtype != torch.float32)

    assert ((found - linear(values, weight * scale, bias)).abs() <= allowed).all(), module


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("scheme", ["w8a8", "w8a8-static", "w8a16"])
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_each_format_holds_the_same_layers(tmp_path, text, family, scheme, dtype):
    source = write_model(tmp_path / "source", FAMILIES[family].changed(**TIED))
    flags = ["--scheme", scheme, "--layer", f"*_proj={scheme}", "--dtype", dtype, "--format"]
    # Only MindIE reads the legacy layout, and it would drop the biases of this Llama.
    engines = {"compressed-tensors": "vllm", "ascend": "vllm-ascend"}
    engines |= {"ascend-legacy": "mindie"} if family == "qwen2" else {}

    outputs = [
        quantize(source, name, text, *flags, name, "--engine", engine)
        for name, engine in engines.items()
    ]

    assert all(requant("verify", output)["ok"] for output in outputs)
    plain = read_tensors(outputs[0])
    for output in outputs[1:]:
        ascend = load_file(next(output.glob("*.safetensors")))
        assert read_config(output)["tie_word_embeddings"] is False
        for name in read_tensors(source).keys() | {HEAD}:
            module = name.removesuffix(".weight")
            if name.endswith("_proj.weight"):
                assert torch.equal(codes_of(ascend, name), codes_of(plain, name)), name
                if scheme == "w8a8-static":
                    assert_static_arithmetic(ascend, plain, module)
            elif name.endswith(".weight"):
                assert torch.equal(ascend[name], plain[name]), name
