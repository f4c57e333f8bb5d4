"""MindIE's loader takes what requant writes for it, and `requant verify` agrees with it."""

import os
import re
import shutil
import subprocess
from functools import cache

import pytest
import torch

from benchmarks.program import REQUANT, requant
from cases import max_error
from folders import CONFIG, edited_json, edited_tensors, problems_of, read_json
from mindie_breakages import BREAKAGES
from mindie_cases import DENSE, LATENT, LOADED, MOE, REFUSED, REQUESTS, Case, reasons_to_refuse
from mindie_comparison import logits_with, source_tensors, wrong_modules
from mindie_graph import read_back, sort_slots
from models import CALIBRATION, load_model, write_samples, write_tokenizer
from server import LoadError

pytestmark = pytest.mark.skipif(
    not os.environ.get("MINDIE_CHECKOUT"), reason="MINDIE_CHECKOUT names no checkout of MindIE-LLM"
)


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Runs requant for a case, and gives the finished process and the output folder."""
    text = write_samples(tmp_path_factory.mktemp("text") / "calibration.jsonl", CALIBRATION)

    @cache
    def make(case, source):
        folder = tmp_path_factory.mktemp("ours") / "output"
        is_calibrated = "static" in case.request or not case.keeps_weights
        flags = [*case.flags, *(["--calib", text] if is_calibrated else [])]
        command = [REQUANT, case.command, source, folder, *flags]
        return subprocess.run(command, capture_output=True, text=True, check=False), folder

    return make


@pytest.fixture(scope="session")
def folder_of(run, source_of):
    def make(case, source=None):
        done, folder = run(case, source or source_of(case.model, case.dtype))
        assert done.returncode == 0, done.stderr
        return folder

    return make


def load(mindie, folder, source, chip="910B", ranks=2):
    """The modules that MindIE holds, under the source's names, and the scheme of each linear."""
    config = read_json(source, CONFIG)
    # MindIE runs the prediction layer of no other family.
    has_predictor = "kv_lora_rank" in config and "num_nextn_predict_layers" in config
    loaded = mindie.load(folder, chip, ranks, has_predictor)
    assert len(loaded[0]["graphs"]) == 1 + has_predictor
    return read_back(config, source_tensors(source), loaded)


@pytest.mark.parametrize("case", LOADED, ids=str)
def test_our_folder_is_loaded(tmp_path, case, source_of, folder_of, mindie, error_of):
    source, folder = source_of(case.model, case.dtype), folder_of(case)

    modules, schemes = load(mindie, folder, source, case.chip)

    unintended = REQUESTS[case.request].unintended(schemes)
    # MindIE takes no scales for Qwen2-MoE's shared expert.
    assert [name for name in unintended if ".shared_expert." not in name] == []
    if case.keeps_weights:
        assert wrong_modules(modules, schemes, source) == {}
    else:
        assert error_of(logits_with(modules, source, tmp_path), case) < max_error(schemes)
    assert problems_of(folder, "mindie", "--device", case.chip) == []


@pytest.mark.parametrize("case", REFUSED, ids=str)
def test_what_would_not_run_is_refused(case, source_of, run):
    done, folder = run(case, source_of(case.model, case.dtype))

    assert (done.returncode, folder.exists()) == (2, False)
    assert re.search(reasons_to_refuse(case), done.stderr)


@pytest.mark.parametrize(
    ("case", "ranks"),
    [
        (Case("llama", "all-static"), 1),
        (Case("qwen2", "all-static"), 1),
        (Case("qwen3-moe", "static-moe"), 1),
        (Case("deepseek-v3-mtp", "w8a8"), 1),
        (Case("deepseek-v3-mtp", "static-moe"), 4),
    ],
    ids=str,
)
def test_other_numbers_of_ranks(case, ranks, source_of, folder_of, mindie):
    source = source_of(case.model, case.dtype)

    assert wrong_modules(*load(mindie, folder_of(case), source, ranks=ranks), source) == {}


@pytest.mark.parametrize("breakage", BREAKAGES, ids=str)
def test_broken_folder_is_noticed(tmp_path, breakage, source_of, folder_of, mindie):
    source = source_of(breakage.case.model, breakage.case.dtype)
    folder = breakage.broken_copy(folder_of(breakage.case), tmp_path / "broken")

    if breakage.error:
        with pytest.raises(LoadError, match=breakage.error):
            load(mindie, folder, source)
    else:
        assert wrong_modules(*load(mindie, folder, source), source)
    problems = problems_of(folder, "mindie")
    assert any(re.search(breakage.problem, text) for text in problems), problems


def test_latent_pair_stays_int8_where_static_scales_suit_it_badly(
    tmp_path, source_of, folder_of, mindie
):
    case = Case("deepseek-v3", "static-moe")
    source = shutil.copytree(source_of(case.model, case.dtype), tmp_path / "source")
    with edited_tensors(source) as tensors:  # One token has a huge channel, which nothing reads.
        tensors["model.embed_tokens.weight"][:, 0] = 0
        tensors["model.embed_tokens.weight"][CALIBRATION[0, 1], 0] = 1
        tensors["model.layers.0.input_layernorm.weight"][0] = 30
        for name in ("q_a_proj", "kv_a_proj_with_mqa"):
            tensors[f"model.layers.0.self_attn.{name}.weight"][:, 0] = 0

    _, schemes = load(mindie, folder_of(case, source), source)

    assert schemes["model.layers.0.self_attn.q_a_proj"] != "float"


def test_qwen2_moe_keeps_its_shared_expert_float_unasked(tmp_path, source_of, mindie):
    source, folder = source_of("qwen2-moe", "bf16"), tmp_path / "output"

    requant("quantize", source, folder, "--method", "rtn", "--device", "910B")

    assert wrong_modules(*load(mindie, folder, source), source) == {}


def test_mixtral_is_written_in_the_dtype_that_mindie_runs_it_in(source_of, folder_of, mindie):
    """That is always FP16, and a static layer's deq_scale suits only one dtype."""
    folder = folder_of(Case("mixtral", "w8a8"))

    (rank,) = mindie.load(folder, "910B", 1, False)

    ((settings, _),) = rank["graphs"]
    assert settings["isBF16"] == (read_json(folder, CONFIG)["torch_dtype"] == "bfloat16")


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROPES = {
    "llama": LLAMA3,
    "qwen3": YARN,
    "qwen3-moe": YARN,
    "deepseek-v3": YARN,
    "glm": {"rope_type": "default", "partial_rotary_factor": 0.25},
}


@pytest.mark.parametrize("request_name", ["float", "static-moe"])
@pytest.mark.parametrize("model", f"{DENSE} {MOE}".replace("mixtral", "").split())
def test_model_saved_by_transformers_5(tmp_path, model, request_name, source_of, folder_of, mindie):
    """It fuses experts and renames keys. MindIE takes its own defaults for what it cannot find.
    Mixtral's tensors are renamed too, and requant refuses those."""
    original = source_of(model, "bf16")
    rope = ROPES.get(model, {"rope_type": "default"}) | {"rope_theta": 50000.0}
    saved = load_model(original).bfloat16()
    saved.config.rope_parameters = rope
    saved.save_pretrained(tmp_path, save_original_format=False)
    write_tokenizer(tmp_path)
    if model == "deepseek-v3":  # transformers keeps this only from a config that had it.
        with edited_json(tmp_path, CONFIG) as config:
            del config["topk_method"]
    folder = folder_of(Case(model, request_name), tmp_path)

    assert wrong_modules(*load(mindie, folder, original), original) == {}
    (rank,) = mindie.load(folder, "910B", 1, False)
    unscaled = {"rope_type": "default", "factor": 1.0, "partial_rotary_factor": 1}
    assert rank["rope"] == {key: (unscaled | rope)[key] for key in rank["rope"]}


@pytest.mark.parametrize("model", DENSE.split())
def test_910a_warning_is_given_where_deq_scale_does_not_become_f32(model, source_of, run, mindie):
    done, folder = run(Case(model, "static", "910A"), source_of(model, "bf16"))

    (rank,) = mindie.load(folder, "910A", 1, False)

    ((_, (_, *layers, _, _)),) = rank["graphs"]
    _, linears = sort_slots(layers)
    dtypes = {deq_scale.dtype for weight, _, deq_scale, *_ in linears if weight.dtype == torch.int8}
    is_qwen = model.startswith("qwen")
    assert dtypes == {torch.int64 if is_qwen else torch.float32}
    assert ("deq_scale" in done.stderr) == is_qwen


@pytest.mark.parametrize("model", LATENT.split())
def test_legacy_deepseek_has_the_name_that_old_mindie_knows(tmp_path, model, folder_of):
    legacy, current = (
        folder_of(Case(model, "w8a8", layout=layout)) for layout in ("ascend-legacy", "ascend")
    )

    requant("quantize", legacy, tmp_path / "repacked", "--format", "ascend", "--method", "rtn")

    original = read_json(current, CONFIG)["model_type"]
    assert original == model.replace("-", "_")
    assert read_json(legacy, CONFIG)["model_type"] == re.sub("deepseek.*", "deepseekv2", original)
    assert read_json(tmp_path / "repacked", CONFIG)["model_type"] == original
