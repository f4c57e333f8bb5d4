"""Fixtures that make each folder when it is first asked for. Tests must not change them."""

import os
from functools import cache
from pathlib import Path

import pytest

from benchmarks.program import requant
from mindie import MindIE
from models import CALIBRATION, load_model, logits_of, write_model, write_samples
from references import make_references
from server import Server


@pytest.fixture(scope="session")
def source_of(tmp_path_factory):
    @cache
    def make(model, dtype):
        folder = tmp_path_factory.mktemp("source")
        write_model(folder, model, dtype)
        return folder

    return make


@pytest.fixture(scope="session")
def output_of(tmp_path_factory, source_of):
    text = write_samples(tmp_path_factory.mktemp("text") / "calibration.jsonl", CALIBRATION)

    @cache
    def make(case):
        folder = tmp_path_factory.mktemp("ours") / "output"
        is_calibrated = any("static" in flag or flag in ("smooth", "best") for flag in case.flags)
        calibration = ["--calib", text] if is_calibrated else []
        requant("quantize", source_of(case.model, case.dtype), folder, *case.flags, *calibration)
        return folder

    return make


@pytest.fixture(scope="session")
def reference_of(source_of):
    home = make_references(source_of)
    return lambda reference: home / str(reference)


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    with (
        Server("vllm", tmp_path_factory.mktemp("vllm")) as vllm,
        Server("vllm-ascend", tmp_path_factory.mktemp("vllm")) as ascend,
        Server("vllm-ascend-310p", tmp_path_factory.mktemp("vllm")) as ascend_310p,
    ):
        yield {"vllm": vllm, "vllm-ascend": ascend, "vllm-ascend-310p": ascend_310p}


@pytest.fixture(scope="session")
def mindie(tmp_path_factory):
    if not os.environ.get("MINDIE_CHECKOUT"):
        pytest.skip("MINDIE_CHECKOUT names no checkout of MindIE-LLM")
    checkout = Path(os.environ["MINDIE_CHECKOUT"]).resolve()
    with MindIE(checkout, tmp_path_factory.mktemp("mindie")) as process:
        yield process


@pytest.fixture(scope="session")
def error_of(source_of):
    """The relative L2 error of the median token's logits: a few change experts, and move far."""
    exact = cache(lambda source: logits_of(load_model(source)))

    def measure(logits, case):
        expected = exact(source_of(case.model, case.dtype))
        return float(((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median())

    return measure
