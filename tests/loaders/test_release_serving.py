"""The servers take what the default command and `best` make of the newer families."""

import shutil
from fnmatch import fnmatch
from functools import cache

import pytest
import torch

from benchmarks.program import requant
from folders import CONFIG, edited_json, problems_of, read_tensors
from models import write_samples
from release_folders import write_release
from release_models import CALIBRATION, PROMPT, WITH_MTP, error_of, exact_logits, write_model
from releases import RELEASES
from server import LoadError

# DeepSeek-V4 has no stand-ins: test_stacks.py compares its parameters.
NAMES = [*(name for name in RELEASES if name != "deepseek-v4"), "qwen3.5-tied", "qwen3-vl-tied"]
ENGINES = ["vllm", "vllm-ascend"]
METHODS = {"default": (), "best": ("--method", "best")}
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
MAX_ERROR = 0.1
# Its small linear attention magnifies any rounding: BF16 alone gives 0.02.
MAX_ERRORS = {"qwen3.5-moe": 0.2}
# The draft gets the model's error too, and its rotation is not exact.
MAX_DRAFT_ERROR = 0.3

# By glob over the servers' names for the text model's linears; the last match wins.
NEVER_QUANTIZED = "*.gate *_gate *router* *.kv_b_proj *.wk *weights_proj *.in_proj_ba *.conv1d"
TOWERS = "visual.* *vision* *connector* *projector*"
STATIC_ATTENTION = {"*.self_attn.*": "w8a8-static"}
QWEN_MOE = "*.self_attn.o_proj *.shared_expert.*"
# As msModelSlim's lab_practice has them, and for vLLM llm-compressor's examples.
RECIPES = {
    ("vllm-ascend", "qwen3.5"): {"*.linear_attn.*": "float"},
    ("vllm-ascend", "qwen3.5-moe"): {f"*.linear_attn.* {QWEN_MOE}": "float"},
    ("vllm-ascend", "qwen3-next"): {f"*.linear_attn.out_proj {QWEN_MOE}": "float"},
    ("vllm-ascend", "glm-5"): STATIC_ATTENTION,
    ("vllm-ascend", "deepseek-v3.2"): STATIC_ATTENTION | {"*.wq_b": "float"},
    ("vllm-ascend", "kimi-k2.5"): STATIC_ATTENTION,
    ("vllm-ascend", "qwen3-vl"): {"*": "w8a8-static", "*.down_proj": "float"},
    ("vllm-ascend", "qwen3-vl-moe"): STATIC_ATTENTION,
    ("vllm-ascend", "gpt-oss"): {"*.experts*": "float"},  # Its INT8 experts have no biases.
    ("vllm", "qwen3-next"): {"*.linear_attn.*": "float"},
    ("vllm", "glm-5"): {"*.layers.0.*": "float"},
}


def intended(engine, name, module):
    recipe = RECIPES.get((engine, name.removesuffix("-tied")), {})
    rules = [("*", "w8a8"), *recipe.items(), (f"{NEVER_QUANTIZED} {TOWERS}", "float")]
    return [s for globs, s in rules if any(fnmatch(module, glob) for glob in globs.split())][-1]


@pytest.fixture(scope="module")
def release_of(tmp_path_factory):
    return cache(lambda name: write_model(tmp_path_factory.mktemp("release"), name))


@pytest.fixture(scope="module")
def exact_of(release_of):
    return cache(lambda name: exact_logits(release_of(name)))


@pytest.fixture(scope="module")
def quantized(tmp_path_factory, release_of):
    text = write_samples(tmp_path_factory.mktemp("text") / "calibration.jsonl", CALIBRATION)

    @cache
    def make(name, *flags):
        folder = tmp_path_factory.mktemp("ours") / "output"
        requant("quantize", release_of(name), folder, "--calib", text, "--threads", "1", *flags)
        return folder

    return make


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("engine", ENGINES)
def test_model_is_served(servers, quantized, exact_of, engine, name, method):
    folder = quantized(name, "--engine", engine, *METHODS[method])

    schemes, logits = servers[engine].run(folder, PROMPT)

    assert schemes == {module: intended(engine, name, module) for module in schemes}
    assert error_of(logits, exact_of(name)) < MAX_ERRORS.get(name, MAX_ERROR)
    assert problems_of(folder, engine) == []


@pytest.mark.parametrize("name", WITH_MTP)
@pytest.mark.parametrize("engine", ENGINES)
def test_mtp_layer_drafts_as_the_sources_does(servers, release_of, quantized, engine, name):
    _, exact = servers[engine].run(release_of(name), PROMPT, **MTP)

    for flags in METHODS.values():
        folder = quantized(name, "--engine", engine, *flags)
        schemes, logits = servers[engine].run(folder, PROMPT, **MTP)

        stays_float = (engine, name) == ("vllm-ascend", "qwen3.5-moe")
        assert (set(schemes.values()) == {"float"}) == stays_float
        assert error_of(logits, exact) < MAX_DRAFT_ERROR


@pytest.mark.parametrize("engine", ENGINES)
def test_gemma4_with_one_float_layer_that_lacks_v_proj(servers, quantized, exact_of, engine):
    folder = quantized("gemma4", "--engine", engine, "--skip", "*.2.self_attn.k_proj")

    schemes, logits = servers[engine].run(folder, PROMPT)

    assert [scheme for name, scheme in schemes.items() if "qkv" in name and "lang" in name] == [
        "w8a8",
        "w8a8",
        "float",
    ]
    assert error_of(logits, exact_of("gemma4")) < MAX_ERROR


def test_fp16_is_refused_where_vllm_refuses_it(tmp_path, servers, release_of):
    for name, is_refused in {"gemma3": True, "gemma3-text": True, "gemma4": False}.items():
        folder = tmp_path / name
        requant("quantize", release_of(name), folder, "--method", "rtn", "--dtype", "fp16")

        assert bool(problems_of(folder, "vllm")) == is_refused
        if is_refused:
            with pytest.raises(LoadError, match="does not support float16"):
                servers["vllm"].run(folder, PROMPT, dtype="float16")
        else:
            servers["vllm"].run(folder, PROMPT, dtype="float16")


# ---- MindIE ----

V32_SIZES = {"index_n_heads": 64, "index_head_dim": 128, "v_head_dim": 24, "moe_layer_freq": 1}


def with_vision_tokens(source, folder):
    """MindIE needs these tokens, which the releases' configs have."""
    shutil.copytree(source, folder)
    with edited_json(folder, CONFIG) as config:
        config.update(video_token_id=1, vision_start_token_id=2, vision_end_token_id=3)
    return folder


@pytest.mark.parametrize("name", ["qwen3-vl", "qwen3-vl-moe"])
def test_mindie_takes_qwen3_vl_only_in_float(tmp_path, mindie, release_of, quantized, name):
    source = with_vision_tokens(release_of(name), tmp_path / "source")
    requant("convert", source, tmp_path / "float", "--engine", "mindie")

    mindie.load(tmp_path / "float", "910B", 1, False)
    assert problems_of(tmp_path / "float", "mindie") == []

    folder = with_vision_tokens(quantized(name, "--device", "910B"), tmp_path / "w8a8")
    (folder / "requant-manifest.json").unlink()
    with pytest.raises(LoadError, match=r"visual.*quant_bias"):
        mindie.load(folder, "910B", 1, False)
    (problem,) = problems_of(folder, "mindie")
    assert "static vision tower" in problem


def int8_weights(dtypes):
    """Those of attention, in the layers that MindIE runs."""
    names = (name for name, dtype in dtypes.items() if dtype == torch.int8)
    return {name for name in names if fnmatch(name, "model.layers.[012].self_attn.*.weight")}


@pytest.fixture(scope="module")
def v32_for_mindie(tmp_path_factory):
    """MindIE takes the release's sizes for the indexer, whatever the config says."""
    source = tmp_path_factory.mktemp("release")
    release = RELEASES["deepseek-v3.2"].changed(**V32_SIZES)
    text = write_samples(source / "calibration.jsonl", CALIBRATION)
    write_release(source, release)

    def make(*flags):
        folder = tmp_path_factory.mktemp("ours") / "output"
        requant("quantize", source, folder, "--calib", text, "--threads", "1", *flags)
        return folder

    return make


@pytest.mark.parametrize("method", METHODS)
def test_mindie_takes_v32(mindie, v32_for_mindie, method):
    folder = v32_for_mindie("--engine", "mindie", *METHODS[method])

    (dtypes,) = mindie.load(folder, "910B", 1, False)

    stored = {name: tensor.dtype for name, tensor in read_tensors(folder).items()}
    assert int8_weights(dtypes) == int8_weights(stored) != set()
    assert problems_of(folder, "mindie") == []


def test_verify_knows_what_mindie_cannot_take_of_v32(mindie, v32_for_mindie):
    dynamic = v32_for_mindie("--device", "910B", "--scheme", "w8a8")
    with pytest.raises(LoadError, match="deq_scale"):
        mindie.load(dynamic, "910B", 1, False)
    assert "only with static W8A8" in "".join(problems_of(dynamic, "mindie"))

    # It casts the codes to floats, and says nothing.
    indexed = v32_for_mindie("--device", "910B", "--layer", "*.wq_b=w8a8-static")
    (dtypes,) = mindie.load(indexed, "910B", 1, False)
    assert dtypes["model.layers.0.self_attn.indexer.wq_b.weight"] == torch.bfloat16
    assert "indexer.wq_b" in "".join(problems_of(indexed, "mindie"))
