"""Quantized folders run in transformers as intended, and as `requant eval` simulates them."""

from fnmatch import fnmatch

import pytest
from compressed_tensors.utils.match import match_name

from benchmarks.program import requant
from checkpoints import read_config
from families import FAMILIES, Text, Variant, divergence, write_model
from loading import load_model
from peer_rounding import int8_group, write_rounded, write_static

# Once one value rounds the other way, all later roundings differ: only the means can agree.
KL_NOISE = 0.1

# Flags, and the scheme that each projection should get; the last match wins.
RECIPES = {
    "dynamic": ("", {"*": "w8a8"}),
    "fp8": ("--scheme fp8", {"*": "fp8"}),
    "static": ("--layer *_proj=w8a8-static", {"*": "w8a8-static"}),
    "static-unsmoothed": ("--layer *_proj=w8a8-static --method rtn", {"*": "w8a8-static"}),
    "static-and-dynamic": (
        "--layer *_proj=w8a8-static --layer *.down_proj=w8a8",
        {"*": "w8a8-static", "*.down_proj": "w8a8"},
    ),
    "mixed": (
        "--layer *.1.mlp.*=w8a16 --layer *.0.*.k_proj=w8a8-static --layer *.1.*.o_proj=float "
        "--layer *.0.*.down_proj=fp8",
        {
            "*": "w8a8",
            "*.1.mlp.*": "w8a16",
            "*.0.*.[qkv]_proj": "w8a8-static",
            "*.1.*.o_proj": "float",
            "*.0.*.down_proj": "fp8",
        },
    ),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("source"), FAMILIES["qwen2"], outliers=True)


@pytest.fixture
def text(tmp_path):
    return Text(tmp_path / "text.jsonl", [128] * 4)


def scheme_of(module):
    """What compressed-tensors made of the module while transformers loaded it."""
    scheme = getattr(module, "quantization_scheme", None)
    if scheme is None:
        return "float"
    if scheme.input_activations is None:
        return "w8a16"
    if scheme.weights.type == "float":
        return "fp8"
    return "w8a8" if scheme.input_activations.dynamic else "w8a8-static"


def assert_schemes(folder, intended):
    rules = read_config(folder)["quantization_config"]
    lists = [group["targets"] for group in rules["config_groups"].values()] + [rules["ignore"]]
    for name, module in load_model(folder).named_modules():
        if name.endswith("_proj"):
            expected = [scheme for glob, scheme in intended.items() if fnmatch(name, glob)][-1]
            assert scheme_of(module) == expected, name
            # Loaders differ in which of two matches they take.
            assert sum(any(match_name(name, entry) for entry in each) for each in lists) <= 1


def assert_simulated(source, folder, text):
    kl, top1 = divergence(load_model(source), load_model(folder), text.samples)
    _, result = text.evaluate(source, folder)
    print(f"KL {result['kl']:.5f} for {kl:.5f}; top-1 {result['top1']:.3f} for {top1:.3f}")
    assert result["kl"] == pytest.approx(kl, rel=KL_NOISE)
    assert result["top1"] == pytest.approx(top1, abs=0.04)


@pytest.mark.parametrize("recipe", RECIPES)
def test_our_output(tmp_path, source, text, recipe):
    flags, intended = RECIPES[recipe]

    requant("quantize", source, tmp_path / "output", "--calib", *text.flags, *flags.split())

    assert_schemes(tmp_path / "output", intended)
    assert_simulated(source, tmp_path / "output", text)


def test_demoted_layers_are_dynamic(tmp_path, text):
    source, output = write_model(tmp_path / "source", FAMILIES["llama"]), tmp_path / "output"
    model = load_model(source, dtype="auto").requires_grad_(False)
    # One token alone has channel 0, which drives every input of the last down_proj sky-high.
    for name, tensor in model.named_parameters():
        if ".o_proj." in name or ".down_proj." in name:
            tensor[0] = 0
        if fnmatch(name, "*.1.mlp.[gu]*.weight"):
            tensor[:, 0] = 10
    model.model.embed_tokens.weight[:, 0] = 0
    model.model.embed_tokens.weight[text.samples[0][0, 5], 0] = 8
    model.save_pretrained(source)

    requant("quantize", source, output, "--calib", *text.flags, "--scheme", "w8a8-static")

    assert_schemes(output, {"*": "w8a8-static", "*.down_proj": "w8a8"})


def test_layer_1_is_not_layer_11(tmp_path):
    source = write_model(tmp_path / "source", Variant("llama", {"num_hidden_layers": 12}))
    flags = ["--method", "rtn", "--layer", "*.1.*_proj=w8a16"]

    requant("quantize", source, tmp_path / "output", *flags)

    assert_schemes(tmp_path / "output", {"*": "w8a8", "*.1.*": "w8a16"})


DYNAMIC_RECIPES = {
    **{name: {"scheme": name} for name in ("W8A8", "FP8_DYNAMIC")},
    "weights-only": {"config_groups": {"a": int8_group()}},
    "asymmetric": {
        "config_groups": {"a": int8_group(strategy="token", dynamic=True, symmetric=False)}
    },
    "names-beat-regexes": {
        "config_groups": {
            "a": int8_group(["re:.*_proj"]),
            "b": int8_group(
                [f"model.layers.1.self_attn.{x}_proj" for x in "qkv"],
                strategy="token",
                dynamic=True,
            ),
        }
    },
}


@pytest.mark.parametrize("recipe", DYNAMIC_RECIPES)
def test_llmcompressor_dynamic_output(tmp_path, source, text, recipe):
    write_rounded(load_model(source), tmp_path / "peer", **DYNAMIC_RECIPES[recipe])

    assert_simulated(source, tmp_path / "peer", text)


@pytest.mark.parametrize("symmetric", [True, False])
def test_llmcompressor_static_output(tmp_path, source, text, symmetric):
    write_static(load_model(source), tmp_path / "peer", text.samples, symmetric)

    assert_simulated(source, tmp_path / "peer", text)
