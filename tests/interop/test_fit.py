"""`fit` and `inspect`, against transformers' own models and caches, and against the writer."""

import json
import re
import subprocess
from functools import cache

import pytest
import torch
from tokenizers import Tokenizer, models

from benchmarks.program import REQUANT, requant
from checkpoints import read_config, read_tensors, total_bytes, write_source
from families import (
    FAMILIES,
    MIXTURE_VARIANTS,
    Text,
    Variant,
    new_model,
    write_fp8_twins,
    write_model,
)
from formulas import in_module
from published import PUBLISHED
from release_folders import MTP_LAYERS, load_release, write_release
from releases import RELEASES
from releases_not_run import NOT_RUN
from test_four_bit import SOURCES

VARIANTS = FAMILIES | MIXTURE_VARIANTS | {"qwen3-default-head": Variant("qwen3")}
TOKENS = 7


def options_of(result):
    return {option["name"]: option for option in result["options"]}


def comparable(option):
    """Without paths, and without the tensors that a note lists in their order in the files."""
    note = re.sub(r"/[^\s:]+|: \w*model\..*", "", option.get("note") or "")
    commands = dict.fromkeys(["command", "serve_command", "max_size_command"])
    other = option.get("other_split", {}) | commands
    return option | commands | {"note": note, "other_split": other}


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
        layers = model(torch.arange(TOKENS)[None], use_cache=True).past_key_values.layers
    held = latents or [tensor for layer in layers for tensor in (layer.keys, layer.values)]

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


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    wide = Variant("llama").changed(hidden_size=384, intermediate_size=256)
    return write_model(tmp_path_factory.mktemp("llama"), wide)


def stored_size(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    result = requant("fit", folder / "config.json", "--device", "A100")
    return result.get("tensors"), result.get("bytes")


@pytest.mark.parametrize("name", ["int4-zeros", "int4-channel", "awq", "awq-symmetric", "gptq4"])
def test_a_4_bit_release_is_counted_as_its_makers_pack_it(llama, name, tmp_path):
    source, stored = SOURCES[name], read_tensors(llama)
    for key in [key for key in stored if key.endswith("_proj.weight")]:
        parts, _ = source.weight(*stored.pop(key).shape)
        parts.pop("bias", None)  # No config tells of AutoGPTQ's.
        if "weight_shape" in parts:  # As Kimi has it.
            parts["weight_shape"] = parts["weight_shape"].int()
        stored |= in_module(key.removesuffix(".weight"), parts)

    config = read_config(llama) | {"quantization_config": source.config}
    assert stored_size(config, tmp_path) == (len(stored), total_bytes(stored))


@pytest.mark.parametrize("scheme", ["w8a8", "fp8"])
def test_an_8_bit_release_is_counted_as_it_is_written(llama, scheme, tmp_path):
    requant("quantize", llama, tmp_path / "out", "--scheme", scheme, "--method", "rtn")
    stored = read_tensors(tmp_path / "out")

    assert stored_size(read_config(tmp_path / "out"), tmp_path) == (
        len(stored),
        total_bytes(stored),
    )


def test_an_encoding_that_is_not_counted_has_no_size(llama, tmp_path):
    config = read_config(llama) | {"quantization_config": SOURCES["int4-g-idx"].config}
    assert stored_size(config, tmp_path) == (None, None)


@pytest.mark.parametrize("release", PUBLISHED.values(), ids=PUBLISHED)
def test_totals_are_the_published_ones(release, tmp_path):
    """Each expert adds the same, and hundreds take seconds: two small counts give the line."""
    six, seven = (stored_size(release.with_experts(count), tmp_path) for count in (6, 7))
    totals = [a + (release.experts - 6) * (b - a) for a, b in zip(six, seven, strict=True)]

    assert totals == [release.tensors, release.bytes]


# ---- The releases' own names and layouts ----

ALL_RELEASES = RELEASES | NOT_RUN
LONG = 128  # Past every window of these models, and a whole number of their pools.


@pytest.fixture(scope="module")
def release_of(tmp_path_factory):
    @cache
    def make(name):
        has_mtp = ALL_RELEASES[name].config()["model_type"] in MTP_LAYERS
        folder = write_release(tmp_path_factory.mktemp("release"), ALL_RELEASES[name], mtp=has_mtp)
        Tokenizer(models.BPE({"a": 0}, [])).save(str(folder / "tokenizer.json"))
        return folder

    return make


@pytest.mark.parametrize("name", ALL_RELEASES)
def test_config_alone_gives_a_release_s_tensors(release_of, name):
    folder, flags = release_of(name), ["--device", "A100", "--count", "2"]
    sketched, whole = (requant("fit", path, *flags) for path in (folder / "config.json", folder))
    tensors = read_tensors(folder)

    assert whole["from_weights"]
    assert not sketched["from_weights"]
    assert sketched["tensors"] == len(tensors)
    assert sketched["parameters"] == sum(tensor.numel() for tensor in tensors.values())
    assert sketched["bytes"] == total_bytes(tensors)
    assert list(map(comparable, sketched["options"])) == list(map(comparable, whole["options"]))


def cached_values(model, tokens):
    """Where a server differs from transformers: it keeps a window's newest token too, and of a
    convolution's inputs only those before the newest."""
    layers = model(torch.arange(tokens)[None] % 50, use_cache=True).past_key_values.layers
    total = 0
    for layer in layers:
        held = vars(layer)
        entries = [held[key] for key in ("keys", "values") if held.get(key) is not None]
        if entries and torch.equal(*entries):  # DeepSeek-V4's key is its value.
            entries.pop()
        window = held.get("sliding_window")
        total += sum(each[:, :, 0].numel() * (window or each.shape[2]) for each in entries)
        total += sum(each[..., 1:].numel() for each in held.get("conv_states", {}).values())
        rest = [held.get("indexer_keys"), *held.get("recurrent_states", {}).values()]
        rest += held.get("compressed_kv", {}).values()
        total += sum(each.numel() for each in rest if each is not None)
    return total


@pytest.mark.parametrize(
    "name", ["qwen3.5", "glm-5", "gpt-oss", "gemma3", "gemma4", "deepseek-v4", "llama4", "step3.7"]
)
def test_each_kind_of_layer_caches_what_transformers_does(release_of, name):
    folder = release_of(name)
    model = load_release(folder).requires_grad_(False)
    short, long = cached_values(model, LONG), cached_values(model, 2 * LONG)
    option = options_of(requant("fit", folder, "--device", "A100"))["fp32"]

    assert option["kv_bytes_per_token"] * LONG == 4 * (long - short)
    # As vLLM keeps them: two pools of 4 tokens, or one of 128, with a score for each value.
    pools = 2 * (8 * 2 * 2 * (32 + 16)) + 128 * 2 * 32 if name == "deepseek-v4" else 0
    assert option["kv_bytes_per_sequence"] == 4 * (2 * short - long + pools)


@pytest.mark.parametrize("name", NOT_RUN)
def test_a_family_that_is_not_run_is_rounded_and_checked(release_of, name, tmp_path):
    folder = release_of(name)
    assert not requant("inspect", folder)["can_run"]
    assert requant("quantize", folder, tmp_path / "out")["method"] == "rtn"
    for path in (folder, tmp_path / "out"):
        result = requant("verify", path)
        assert result["ok"]
        assert not any("every tensor" in line for line in result["unchecked"])

    tensors = read_tensors(folder)
    lost = next(key for key in sorted(tensors) if re.search(r"layers\.1\..*shared?_expert", key))
    del tensors[lost]
    broken = write_source(tmp_path / "broken", read_config(folder), tensors)
    run = subprocess.run([REQUANT, "verify", broken], capture_output=True, text=True, check=False)
    assert run.returncode == 1
    assert f"{lost} is missing" in run.stdout + run.stderr
