"""`fit` and `inspect`, against transformers' own models and caches, and against the writer."""

import pytest
import torch
from tokenizers import Tokenizer, models

from benchmarks.program import requant
from checkpoints import read_tensors, total_bytes
from families import (
    FAMILIES,
    MIXTURE_VARIANTS,
    Text,
    Variant,
    new_model,
    write_fp8_twins,
    write_model,
)

VARIANTS = FAMILIES | MIXTURE_VARIANTS | {"qwen3-default-head": Variant("qwen3")}
TOKENS = 7


def options_of(result):
    return {option["name"]: option for option in result["options"]}


def comparable(option):
    """Without paths, and without the tensors that a note lists in their order in the files."""
    note = (option.get("note") or "").partition(": model.")[0]
    return option | {"command": None, "serve_command": None, "note": note}


@pytest.fixture(scope="module", params=VARIANTS)
def variant(request):
    return VARIANTS[request.param]


@pytest.fixture(scope="module")
def source(variant, tmp_path_factory):
    """With a tokenizer, as `fit` expects of a release: a static scheme needs one."""
    folder = write_model(tmp_path_factory.mktemp("source"), variant)
    Tokenizer(models.BPE({"a": 0}, [])).save(str(folder / "tokenizer.json"))
    return folder


def test_parameters_are_those_of_transformers(variant, source):
    model = new_model(variant)
    tensors = {
        tensor.data_ptr(): tensor for tensor in model.state_dict().values()
    }  # Tied ones once.
    expected = sum(tensor.numel() for tensor in tensors.values())

    assert requant("fit", source / "config.json", "--device", "A100")["parameters"] == expected
    inspected = requant("inspect", source)
    assert inspected["parameters"] == expected
    assert inspected["bytes"] == total_bytes(read_tensors(source))


def test_cache_is_that_of_transformers(variant, source):
    model = new_model(variant)
    latents = []
    for name, module in model.named_modules():
        if name.endswith("kv_a_proj_with_mqa"):  # Servers cache this, and not what it expands to.
            module.register_forward_hook(lambda _module, _input, output: latents.append(output))
    with torch.no_grad():
        cache = model(torch.arange(TOKENS)[None], use_cache=True).past_key_values
    held = latents or [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]

    option = options_of(requant("fit", source, "--device", "A100"))["bf16"]
    assert option["kv_bytes_per_token"] * TOKENS == sum(tensor.nbytes for tensor in held)


@pytest.mark.parametrize("device", ["K100_AI", "910B", "310P"])
def test_config_alone_agrees_with_the_weights_and_the_writer(source, device, tmp_path):
    flags = ["--device", device, "--count", "2"]
    sketched = options_of(requant("fit", source / "config.json", *flags))
    options = options_of(requant("fit", source, *flags))
    text = Text(tmp_path / "ids.jsonl", [40])

    for name, option in options.items():
        assert comparable(sketched[name]) == comparable(option)
        if option["supported"]:
            _, command, _, _, *rest = option["command"].split()
            rest += ["--calib", *text.flags] if command == "quantize" else []
            plan = requant(command, source, tmp_path / name, *rest, "--dry-run")
            assert plan["output_bytes"] == option["weight_bytes"], name


def test_an_fp8_release_is_sized_as_its_decoded_weights(tmp_path):
    source = write_model(tmp_path / "source", VARIANTS["deepseek-r1"])
    fp8, _ = write_fp8_twins(source, tmp_path)

    for path in (fp8, fp8 / "config.json"):
        option = options_of(requant("fit", path, "--device", "910B"))["bf16"]
        assert option["weight_bytes"] == total_bytes(read_tensors(source))
