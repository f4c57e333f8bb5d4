"""The plans for all of DeepSeek-R1 and ERNIE-4.5 agree with plain arithmetic."""

import pytest

from benchmarks.plans import ERNIE_RELEASE, FORMATS, R1_RELEASE, check_plan, sparse_copy
from benchmarks.program import requant
from benchmarks.samples import write_samples


@pytest.mark.parametrize("release", [R1_RELEASE, ERNIE_RELEASE], ids=lambda release: release.title)
def test_every_tensor_and_byte_is_accounted_for(tmp_path, release):
    text = write_samples(tmp_path / "text.jsonl", [list(range(512))])
    flags = ["--dry-run", "--scheme", "w8a8-static", "--calib", text]

    with sparse_copy(release, tmp_path) as folder:
        for name, layout in FORMATS.items():
            plan = requant("quantize", folder / "source", folder / "out", "--format", name, *flags)
            check_plan(plan, release.config, layout, "w8a8-static")
