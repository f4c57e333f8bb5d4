"""What DeepSeek-V4 has beyond the tests of every release, in test_releases.py."""

import json

import pytest
import torch
from transformers import AutoConfig

from benchmarks.program import requant
from checkpoints import read_config, read_tensors, write_source
from families import Text, perplexity
from four_bit_releases import write_four_bit
from release_folders import load_release, write_release
from releases import RELEASES

TABLE = "layers.1.ffn.gate.tid2eid"
ONE_LAYER = RELEASES["deepseek-v4"].changed(num_hidden_layers=1, compress_ratios=[4, 0])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_release(tmp_path_factory.mktemp("v4"), RELEASES["deepseek-v4"], outliers=True)


@pytest.fixture
def text(tmp_path):
    """No sample ends with a pool, and the first has two of 128."""
    return Text(tmp_path / "text.jsonl", [261, 3, 131, 18])


def changed(source, folder, tensors=None, **settings):
    return write_source(
        folder / "changed", read_config(source) | settings, read_tensors(source) | (tensors or {})
    )


def assert_runs_as(model, folder, text):
    (result,) = text.evaluate(folder)
    assert result["perplexity"] == pytest.approx(perplexity(model, text.samples), rel=2e-5)


def assert_same_tensors(*folders):
    found, wanted = map(read_tensors, folders)
    assert found.keys() == wanted.keys()
    assert [name for name in wanted if not found[name].equal(wanted[name])] == []


@pytest.mark.parametrize(
    "settings",
    [
        {"hc_mult": 3, "o_groups": 3, "sliding_window": 140, "scoring_func": "sigmoid"},
        {"compress_ratios": [128, 0, 4, 0], "num_hash_layers": 0, "rope_scaling": None},
    ],
    ids=["sizes", "layers"],
)
def test_other_settings(tmp_path, text, settings):
    folder = write_release(tmp_path / "source", RELEASES["deepseek-v4"].changed(**settings))

    assert_runs_as(load_release(folder), folder, text)


def test_the_config_as_transformers_saves_it(tmp_path, source, text):
    config = json.loads(AutoConfig.from_pretrained(source).to_json_string())
    folder = write_source(tmp_path / "saved", config, read_tensors(source))

    assert "compress_ratios" not in config
    assert_runs_as(load_release(source), folder, text)


def test_other_names_are_not_run(tmp_path, source, text):
    load_release(source).save_pretrained(tmp_path / "saved")

    with pytest.raises(RuntimeError, match="only under the names of its release"):
        text.evaluate(tmp_path / "saved")


def test_a_table_of_32_bits(tmp_path, source, text):
    folder = changed(source, tmp_path, {TABLE: read_tensors(source)[TABLE].int()})

    assert_runs_as(load_release(source), folder, text)


@pytest.mark.parametrize("expert", [-1, 12])
def test_a_table_that_names_no_expert_is_refused(tmp_path, source, text, expert):
    folder = changed(source, tmp_path, {TABLE: read_tensors(source)[TABLE].fill_(expert)})

    with pytest.raises(RuntimeError, match=f"{TABLE} sends token .* to expert {expert}, but"):
        text.evaluate(folder)


def test_a_sample_past_the_indexers_reach_is_refused(tmp_path, source):
    """19 tokens fill four pools of 4."""
    folder = changed(source, tmp_path, index_topk=4)
    longest, too_long = (Text(tmp_path / f"{n}.jsonl", [5, n]) for n in (19, 20))

    assert_runs_as(load_release(folder), folder, longest)
    with pytest.raises(RuntimeError, match=r"indexer.*--seq-len 19"):
        too_long.evaluate(folder)


def test_a_source_in_fp8_and_fp4_is_calibrated_as_its_values_are(tmp_path):
    write_four_bit(tmp_path / "coded", tmp_path / "plain", "deepseek-v4")
    text = Text(tmp_path / "text.jsonl", [130])
    flags = ["--method", "best", "--calib", *text.flags]

    for name in ("coded", "plain"):
        requant("quantize", tmp_path / name, tmp_path / f"{name}-best", *flags)

    assert_same_tensors(tmp_path / "coded-best", tmp_path / "plain-best")


def index_scores(model, tokens):
    """[queries, entries]"""
    scores = []
    scorer = model.get_decoder().layers[0].self_attn.compressor.indexer.scorer
    scorer.register_forward_hook(lambda _module, _input, out: scores.append(out[0]))
    with torch.no_grad():
        model(tokens, use_cache=False)
    return scores[0]


@pytest.mark.parametrize("method", ["smooth", "best"])
def test_the_indexer_scores_as_before_with_all_of_attention_quantized(tmp_path, text, method):
    """It is in the first layer, so that no other's rounding reaches it."""
    source = write_release(tmp_path / "source", ONE_LAYER, outliers=True)
    flags = ["--method", method, "--calib", *text.flags]
    for name in ("wq_a", "wkv", "wo_b", "indexer.wq_b"):
        flags += ["--layer", f"*.attn.{name}=w8a8"]
    requant("quantize", source, tmp_path / "output", *flags)
    models = map(load_release, (source, tmp_path / "output"))

    before, after = (index_scores(model, text.samples[0]) for model in models)

    error = ((after - before).norm() / before.norm()).item()
    print(f"the scores move by {error:.3f}")
    assert error < 0.05


def test_an_mtp_layer_keeps_the_streams_from_being_rotated(tmp_path, text):
    """It shares the head, into which a rotation would move the other final norm's weight."""
    source = write_release(tmp_path / "source", ONE_LAYER, mtp=True)
    requant("quantize", source, tmp_path / "rtn", "--method", "rtn")
    requant("quantize", source, tmp_path / "best", "--method", "best", "--calib", *text.flags)
    rounded, best = (read_tensors(tmp_path / method) for method in ("rtn", "best"))

    assert best["mtp.0.attn.wq_b.weight"].dtype == torch.int8
    for name, tensor in rounded.items():
        if name.startswith(("mtp.", "embed.", "head.", "norm.")) or "hc_" in name:
            assert best[name].equal(tensor), name


def test_the_bytes_do_not_depend_on_the_threads(tmp_path, text):
    source = write_release(tmp_path / "source", ONE_LAYER)
    flags = ["--method", "best", "--calib", *text.flags, "--threads"]
    for threads in "13":
        requant("quantize", source, tmp_path / threads, *flags, threads)

    assert_same_tensors(tmp_path / "1", tmp_path / "3")
