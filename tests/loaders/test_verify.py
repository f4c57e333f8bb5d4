"""`requant verify` agrees with the loaders."""

import re

import pytest

from breakages import BREAKAGES
from cases import CASES
from folders import problems_of
from references import REFERENCES, Reference


def assert_caught(breakage, folder):
    for engine in (breakage.case.engine, None):
        problems = problems_of(folder, engine)
        assert any(re.search(breakage.problem, text) for text in problems), (engine, problems)


def reference_like(case):
    return Reference("new", case.request, case.dtype, case.model)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_our_folder_passes(case, output_of):
    assert problems_of(output_of(case), case.engine) == []
    assert problems_of(output_of(case), None) == []


@pytest.mark.parametrize("reference", REFERENCES, ids=str)
def test_modelslim_folder_passes(reference, reference_of):
    engines = [None]
    if reference.writer != "legacy":
        engines.append("vllm-ascend")
    if (reference.model, reference.scheme) != ("qwen2", "mixed"):  # MindIE cannot mix these.
        engines.append("mindie")

    problems = {engine: problems_of(reference_of(reference), engine) for engine in engines}

    if reference.model == "qwen3-moe":
        # msModelSlim leaves the key out, and MindIE fails without it: see mindie_breakages.py.
        (problem,) = problems.pop("mindie")
        assert 'no "quantize"' in problem
    assert problems == {engine: [] for engine in problems}


@pytest.mark.parametrize("breakage", BREAKAGES, ids=str)
def test_our_broken_folder_is_caught(tmp_path, breakage, output_of):
    assert_caught(breakage, breakage.broken_copy(output_of(breakage.case), tmp_path / "broken"))


@pytest.mark.parametrize(
    "breakage",
    [
        b
        for b in BREAKAGES
        if b.case.target == "vllm-ascend" and reference_like(b.case) in REFERENCES
    ],
    ids=str,
)
def test_broken_modelslim_folder_is_caught(tmp_path, breakage, reference_of):
    good = reference_of(reference_like(breakage.case))

    assert_caught(breakage, breakage.broken_copy(good, tmp_path / "broken"))
