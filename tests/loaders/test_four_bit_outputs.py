"""The servers load 4-bit weights, W8A8S and the cache's scales, and compute what `eval` does."""

import os
import shutil
import subprocess
from functools import cache
from itertools import product
from pathlib import Path

import pytest
import torch

from arithmetic import unpack_row_pairs
from benchmarks.program import requant
from cases import Request
from folders import CONFIG, edited_tensors, problems_of, read_json, read_tensors
from mindie_comparison import source_tensors
from mindie_graph import read_back
from models import CALIBRATION, PROMPT, load_model, logits_of, write_samples
from server import LoadError

EXPERTS = "*.experts*"
W4A8 = Request("--scheme w4a8", {"*": "w8a8", EXPERTS: "w4a8"})
REQUESTS = {
    "w4a16": Request("--scheme w4a16", {"*": "w4a16"}),
    "w4a16-32": Request("--scheme w4a16 --group-size 32 --dtype fp16", {"*": "w4a16"}),
    "w4a16-mixed": Request(
        "--scheme w4a16 --layer *.1.self_attn.*=w8a8", {"*": "w4a16", "*.1.self_attn.*": "w8a8"}
    ),
    "w4a16-experts": Request("--scheme w4a16", {"*": "float", EXPERTS: "w4a16"}),
    "w4a8": W4A8,
    "w4a8-static": Request(W4A8.flags, W4A8.schemes | {"*.self_attn.*": "w8a8-static"}),
    "int8-cache": Request("--kv-cache int8", {"*": "w8a8"}),
    "fp8-cache": Request("--kv-cache fp8", {"*": "w8a8"}),
    "w4a8-int8-cache": Request(f"{W4A8.flags} --kv-cache int8", W4A8.schemes),
    "w8a8s": Request("--scheme w8a8s", {"*": "w8a8s", "*.down_proj": "w8a8s float"}),
}
ALL = "rtn smooth best"


def cases_of(table):
    return [case for row in table for case in product(*map(str.split, row))]


SERVED = cases_of(
    [
        ("vllm", "qwen2 qwen3-moe", "w4a16", ALL),
        ("vllm", "qwen2-tied deepseek-v3", "w4a16-32 w4a16-mixed", "rtn"),
        ("vllm", "qwen2 qwen3", "fp8-cache", ALL),
        ("vllm-ascend", "qwen3-moe deepseek-v3", "w4a16-experts", "rtn best"),
        ("vllm-ascend", "qwen3-moe", "w4a8", ALL),
        ("vllm-ascend", "deepseek-v3 kimi-k2 mixtral glm", "w4a8", "rtn"),
        ("vllm-ascend", "deepseek-v3", "w4a8-static", "smooth best"),
        ("vllm-ascend", "qwen2 qwen3", "int8-cache", ALL),
        ("vllm-ascend", "qwen3-moe", "w4a8-int8-cache", "smooth"),
        ("vllm-ascend-310p", "qwen2", "w8a8s", ALL),
    ]
)


@pytest.fixture(scope="module")
def quantized(tmp_path_factory, source_of):
    text = write_samples(tmp_path_factory.mktemp("text") / "calibration.jsonl", CALIBRATION)

    @cache
    def make(engine, model, request, method):
        folder = tmp_path_factory.mktemp("ours") / "output"
        flags = "--engine", engine.removesuffix("-310p"), "--method", method, "--calib", text
        source = source_of(model, "bf16")
        requant("quantize", source, folder, *flags, *REQUESTS[request].flags.split())
        return folder

    return make


def median_error(logits, expected):
    """A few tokens change experts, and move far."""
    return float(((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def kls_from(exact, logits):
    expected = exact.log_softmax(-1)
    return (expected.exp() * (expected - logits.log_softmax(-1))).sum(-1).flatten()


def decoded(folder, scratch):
    requant("convert", folder, scratch / "decoded", "--dtype", "fp32")
    return scratch / "decoded"


@pytest.mark.parametrize("case", SERVED, ids="-".join)
def test_the_server_computes_what_eval_does(tmp_path, servers, source_of, quantized, case):
    engine, model, request, _ = case
    source, folder = source_of(model, "bf16"), quantized(*case)

    schemes, logits = servers[engine].run(folder, PROMPT)

    assert REQUESTS[request].unintended(schemes) == {}
    assert problems_of(folder, engine.removesuffix("-310p")) == []
    # Beside the decoded weights, only the rounding of inputs and of the cache is left.
    assert median_error(logits, logits_of(load_model(decoded(folder, tmp_path)))) < 0.08
    text = write_samples(tmp_path / "prompt.jsonl", PROMPT[None])
    simulated = requant("eval", source, folder, "--text", text)["models"][1]["kl"]
    served = kls_from(logits_of(load_model(source)), logits).sort().values
    # The worst four tokens may have changed experts in the server alone.
    assert served[:-4].mean() < 1.35 * simulated
    assert served.mean() > 0.65 * simulated


RAISED = cases_of(
    [
        ("vllm", "qwen2 qwen3-moe", "w4a16", "smooth best"),
        ("vllm-ascend", "qwen3-moe deepseek-v3", "w4a8 w4a16-experts", "best"),
    ]
)


def quantize_partly_raised(source, folder, share, *flags):
    least = requant("quantize", source, folder, *flags, "--dry-run")["shard_bytes"]
    most = requant("quantize", source, folder, *flags, "--dry-run", "--max-size", "1G")
    size = least + int(share * (most["shard_bytes"] - least))
    return requant("quantize", source, folder, *flags, "--max-size", str(size))["raised"]


@pytest.mark.parametrize("case", RAISED, ids="-".join)
def test_the_server_takes_the_mix_of_max_size(tmp_path, servers, source_of, case):
    engine, model, request, method = case
    source, folder = source_of(model, "bf16"), tmp_path / "output"
    text = write_samples(tmp_path / "calibration.jsonl", CALIBRATION)
    flags = "--engine", engine, "--method", method, "--calib", text
    flags += tuple(REQUESTS[request].flags.split())
    # There, one layer of experts is all that is quantized.
    share = 2 if (model, request) == ("deepseek-v3", "w4a16-experts") else 1 / 3

    raised = quantize_partly_raised(source, folder, share, *flags)
    schemes, logits = servers[engine].run(folder, PROMPT)

    assert set(raised.values()) - {"float"} <= set(schemes.values())
    assert raised
    assert median_error(logits, logits_of(load_model(decoded(folder, tmp_path)))) < 0.08


@pytest.mark.parametrize("module", ["up_proj", "down_proj"])
def test_a_wrong_scale_bias_shows(tmp_path, servers, quantized, module):
    sound = quantized("vllm-ascend", "qwen3-moe", "w4a8", "rtn")
    broken = shutil.copytree(sound, tmp_path / "broken")
    (broken / "requant-manifest.json").unlink()
    with edited_tensors(broken) as tensors:
        for name, tensor in tensors.items():
            if name.endswith(f"{module}.scale_bias"):
                tensor.zero_()

    logits = [servers["vllm-ascend"].run(folder, PROMPT)[1] for folder in (broken, sound)]

    assert median_error(*logits) > 0.08
    assert "scale_bias" in problems_of(broken, "vllm-ascend")[0]


@pytest.mark.parametrize("method", ["rtn", "best"])
def test_packing_and_scale_bias_are_modelslims(tmp_path, quantized, method):
    folder = quantized("vllm-ascend", "qwen3-moe", "w4a8", method)
    python = Path(os.environ["MODELSLIM_VENV"]) / "bin" / "python"
    script = Path(__file__).with_name("run_modelslim_packing.py")
    ours, values = read_tensors(folder), read_tensors(decoded(folder, tmp_path))
    modules = [name.removesuffix(".scale_bias") for name in ours if name.endswith(".scale_bias")]
    pairs = {name: (values[f"{name}.weight"], ours[f"{name}.weight_scale"]) for name in modules}
    torch.save(pairs, tmp_path / "pairs.pt")

    subprocess.run([python, script, tmp_path / "pairs.pt", tmp_path / "theirs.pt"], check=True)

    assert len(modules) == 2 * 4 * 3
    for name, tensor in torch.load(tmp_path / "theirs.pt").items():
        torch.testing.assert_close(ours[name], tensor, rtol=1e-5, atol=1e-5)
    codes = unpack_row_pairs(ours[f"{modules[0]}.weight"])
    assert (codes.min(), codes.max()) == (-8, 7)


IN_MINDIE = cases_of(
    [
        ("deepseek-v3 deepseek-v3-mtp kimi-k2", "w4a8", "rtn", "1 2"),
        ("deepseek-v3-mtp", "w4a8-static", "best", "2"),
        ("llama qwen2", "w4a16", "rtn best", "1"),
        ("llama qwen2 qwen3", "int8-cache", "smooth", "2"),
        ("llama qwen2", "w8a8s", "smooth", "2"),
    ]
)


@pytest.mark.parametrize("case", IN_MINDIE, ids="-".join)
def test_mindie_holds_the_decoded_weights(tmp_path, mindie, source_of, quantized, case):
    model, request, method, ranks = case
    folder = quantized("mindie", model, request, method)
    config = read_json(source_of(model, "bf16"), CONFIG)
    expected = source_tensors(decoded(folder, tmp_path))
    chip = "310P" if request == "w8a8s" else "910B"

    loaded = mindie.load(folder, chip, int(ranks), "num_nextn_predict_layers" in config)

    caches = [rank["caches"] for rank in loaded]
    modules, schemes = read_back(config, expected, loaded)
    for module, (weight, bias) in modules.items():
        assert schemes.get(module) != "w4a8" or bias.abs().max() < 1e-3
        # MindIE holds a router in BF16.
        torch.testing.assert_close(weight, expected[f"{module}.weight"], rtol=4e-3, atol=1e-6)
    as_held = {"w8a8s": "w8a8-static"}.get(request, request.split("-")[0])
    assert as_held in schemes.values() or request == "int8-cache"
    assert not any("w4a8" in s for name, s in schemes.items() if ".layers.2." in name)
    stored = read_tensors(folder)
    scales = {name: torch.cat([cache[name] for cache in caches]) for name in caches[0]}
    assert scales.keys() == {name for name in stored if name.endswith(".kv_cache_scale")}
    assert all(torch.equal(scales[name], stored[name]) for name in scales)
    assert problems_of(folder, "mindie", "--device", chip) == []


@pytest.mark.parametrize("model", ["mixtral", "glm"])
def test_verify_knows_which_families_mindie_has_no_w4a8_for(mindie, quantized, model):
    folder = quantized("vllm-ascend", model, "w4a8", "rtn")

    with pytest.raises(LoadError):
        mindie.load(folder, "910B", 1, False)

    assert any("no W4A8 experts" in problem for problem in problems_of(folder, "mindie"))


@pytest.mark.parametrize("case", [("deepseek-v3-mtp", "w4a8"), ("qwen2", "w8a8-static")], ids=str)
def test_mindie_takes_the_mix_of_max_size(tmp_path, mindie, source_of, case):
    source, folder = source_of(case[0], "bf16"), tmp_path / "output"
    text = write_samples(tmp_path / "calibration.jsonl", CALIBRATION)
    flags = "--engine", "mindie", "--scheme", case[1], "--calib", text
    config = read_json(source, CONFIG)

    raised = quantize_partly_raised(source, folder, 1 / 3, *flags)
    loaded = mindie.load(folder, "910B", 2, "num_nextn_predict_layers" in config)

    expected = source_tensors(decoded(folder, tmp_path))
    modules, _ = read_back(config, expected, loaded)
    assert set(raised.values()) == {"float"}
    for module, (weight, _) in modules.items():
        torch.testing.assert_close(weight, expected[f"{module}.weight"], rtol=4e-3, atol=1e-6)
