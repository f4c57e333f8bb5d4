"""Quantized mixture-of-experts models load and run in transformers."""

import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.utils.match import match_name

from benchmarks.program import requant
from checkpoints import read_config, read_tensors
from families import MIXTURES, V3, VOCABULARY, new_model
from loading import load_model, load_with_separate_experts, logits_of

SMALL = {"num_hidden_layers": 2, "num_experts_per_tok": 2, "initializer_range": 0.06}
QWEN = MIXTURES["qwen3-moe"].changed(**SMALL, num_experts=4)
DEEPSEEK = V3.changed(**SMALL, n_routed_experts=4)
MODELS = {"qwen": (QWEN, False), "qwen-fused": (QWEN, True), "deepseek": (DEEPSEEK, False)}
TOKENS = torch.arange(VOCABULARY).reshape(4, -1)

ALWAYS_FLOAT = r"lm_head|.*\.(embed_tokens|mlp\.gate|kv_b_proj)"
# --skip patterns, and the modules that they leave in float once widened to what servers fuse.
SKIPS = {
    "nothing": ([], ALWAYS_FLOAT),
    "glob": (["*.o_proj"], rf"{ALWAYS_FLOAT}|.*\.o_proj"),
    "fused-group": (
        [r"re:.*\.0\.self_attn\.(k|q_a)_proj"],
        rf"{ALWAYS_FLOAT}|.*\.0\.self_attn\.([qkv]_proj|q_a_proj|kv_a_proj_with_mqa)",
    ),
    "experts": (["model.layers.1.mlp.experts.*"], rf"{ALWAYS_FLOAT}|.*\.1\.mlp\.experts\..*"),
}
# Relative L2 error of the median token's logits: a few tokens change experts, and move far.
# Swapping the experts' gate and up projections gives 0.43.
MAX_ERROR = {"w8a8": 0.06, "w8a16": 0.03, "fp8": 0.16}


@dataclass
class Source:
    folder: Path
    logits: torch.Tensor


def write_random_model(folder, variant, fused):
    model = new_model(variant)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:  # Ones and zeros would hide a lost norm or bias.
            tensor.normal_(1 if "norm" in name else 0, 0.2)
    model.save_pretrained(folder, save_original_format=not fused)
    assert any(tensor.ndim == 3 for tensor in read_tensors(folder).values()) == fused
    return Source(folder, logits_of(load_model(folder), TOKENS))


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return {
        name: write_random_model(tmp_path_factory.mktemp(name), *model)
        for name, model in MODELS.items()
    }


def quantize(source, output, scheme, skip):
    flags = [flag for pattern in SKIPS[skip][0] for flag in ("--skip", pattern)]
    requant("quantize", source.folder, output, "--method", "rtn", "--scheme", scheme, *flags)


@pytest.mark.parametrize("skip", SKIPS)
@pytest.mark.parametrize("scheme", MAX_ERROR)
@pytest.mark.parametrize("model", MODELS)
def test_logits_are_near_the_source(tmp_path, sources, model, scheme, skip):
    source = sources[model]
    quantize(source, tmp_path / "output", scheme, skip)

    # transformers alone also misses float experts in a packed model, llm-compressor's included.
    needs_help = scheme == "w8a8" or (scheme, skip) == ("w8a16", "experts")
    load = load_with_separate_experts if needs_help else load_model
    logits = logits_of(load(tmp_path / "output"), TOKENS)

    errors = (logits - source.logits).norm(dim=-1) / source.logits.norm(dim=-1)
    assert 0 < errors.median() < MAX_ERROR[scheme]


@pytest.mark.parametrize("skip", SKIPS)
@pytest.mark.parametrize("model", MODELS)
def test_ignore_matches_the_float_modules(tmp_path, sources, model, skip):
    output = tmp_path / "output"
    quantize(sources[model], output, "w8a8", skip)
    config = QuantizationConfig.model_validate(read_config(output)["quantization_config"])
    dtypes = {
        name.removesuffix(".weight"): tensor.dtype
        for name, tensor in read_tensors(output).items()
        if name.endswith(".weight") and tensor.ndim == 2
    }
    floats = {module for module in dtypes if re.fullmatch(SKIPS[skip][1], module)}

    assert {module for module, dtype in dtypes.items() if dtype != torch.int8} == floats
    # Servers build routers as Linear, so they need an entry; the embedding does not.
    linears = dtypes.keys() - {"model.embed_tokens"}
    ignored = {name for name in linears if any(match_name(name, e) for e in config.ignore)}
    assert ignored == floats & linears
    # An entry for the router must not catch the MLP that servers fuse.
    assert not any(match_name("model.layers.1.mlp.gate_up_proj", e) for e in config.ignore)
