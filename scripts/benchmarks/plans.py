"""Dry runs over the complete tensor lists of released models, checked against plain arithmetic."""

import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.jobs import requant_command
from benchmarks.markdown import gigabytes
from benchmarks.measure import measure
from benchmarks.samples import write_samples
from benchmarks.shapes import ERNIE, KIMI, R1, Config, Entry, entries_of
from benchmarks.sources import write_sparse


@dataclass(frozen=True)
class Release:
    """The tensor and byte totals are those of the published checkpoint's headers."""

    title: str
    config: Config
    shards: int
    tensors: int
    size: int


@dataclass(frozen=True)
class Format:
    """The bytes of each tensor that goes with a layer's codes."""

    per_row: tuple[int, ...]
    static_per_row: tuple[int, ...]
    static_scalars: tuple[int, ...]
    is_ascend: bool = True


R1_RELEASE = Release("DeepSeek-R1", R1, 163, 91_991, 688_574_839_360)
ERNIE_RELEASE = Release("ERNIE-4.5-21B-A3B", ERNIE, 9, 5_504, 43_906_162_432)
# These totals are from the config, without the tower.
KIMI_RELEASE = Release("Kimi-K2.5's text model", KIMI, 64, 208_215, 594_205_904_896)
FORMATS = {
    "compressed-tensors": Format((2,), (), (2, 1), is_ascend=False),
    "ascend": Format((4, 4), (4, 4), (4, 4)),
    "ascend-legacy": Format((2, 2), (4, 4), (2, 2)),
}
RECIPES = [("rtn", "w8a8"), ("smooth", "w8a8"), ("smooth", "w8a8-static")]
QUANTIZED = re.compile(r".*\.(([qkvo]|q_[ab]|gate|up|down)_proj|kv_a_proj_with_mqa)\.weight")


@contextmanager
def sparse_copy(release: Release, work: Path) -> Iterator[Path]:
    """A scratch folder with the model in "source"."""
    with TemporaryDirectory(dir=work) as folder:
        entries = write_sparse(Path(folder, "source"), release.config, release.shards)
        assert len(entries) == release.tensors
        assert sum(entry.size for entry in entries) == release.size
        yield Path(folder)


def plan_rows(work: Path) -> Iterator[dict[str, str]]:
    for release in (R1_RELEASE, ERNIE_RELEASE):
        with sparse_copy(release, work) as folder:
            write_samples(folder / "text.jsonl", [list(range(512))] * 32)
            for name, recipe in itertools.product(FORMATS, RECIPES):
                yield plan_row(release, folder, name, *recipe)


def plan_row(release: Release, folder: Path, name: str, method: str, scheme: str) -> dict[str, str]:
    flags = ["--dry-run", "--format", name, "--method", method, "--scheme", scheme]
    flags += ["--calib", str(folder / "text.jsonl")] if method == "smooth" else []
    done = measure(requant_command("quantize", folder / "source", folder / "output", *flags))
    plan = json.loads(done.stdout)
    assert plan["input_bytes"] == release.size, plan
    check_plan(plan, release.config, FORMATS[name], scheme)
    return {
        "Model": release.title,
        "Job": f"{name}, {scheme}, {method}",
        "Output": f"{plan['tensors']:,} tensors, {gigabytes(plan['output_bytes'])}",
        "CPU time": f"{done.cpu_seconds:.2f} s",
        "Peak RSS": f"{done.peak_mib:.0f} MiB",
        "Memory for the real run": f"{plan['memory_bytes'] / 2**20:.0f} MiB",
    }


def check_plan(plan: Config, config: Config, layout: Format, scheme: str) -> None:
    entries = entries_of(config)
    assert plan["parameters"] == sum(math.prod(entry.shape) for entry in entries), plan
    if config["tie_word_embeddings"] and layout.is_ascend:
        entries.append(entries[0])  # As lm_head.
    schemes = {entry: scheme_of(entry, scheme) for entry in entries}
    sizes = [size for entry in entries for size in stored_sizes(entry, schemes[entry], layout)]
    assert plan["tensors"] == len(sizes), (plan, len(sizes))
    assert plan["output_bytes"] == sum(sizes), (plan, sum(sizes))
    counts = Counter(schemes.values())
    for each in ("w8a8", "w8a8-static"):
        assert plan["layers"].get(each, 0) == counts[each], (plan, counts)


def scheme_of(entry: Entry, scheme: str) -> str:
    """Only attention can be static."""
    if not QUANTIZED.fullmatch(entry.name):
        return "float"
    return scheme if ".self_attn." in entry.name else "w8a8"


def stored_sizes(entry: Entry, scheme: str, layout: Format) -> list[int]:
    count, rows = math.prod(entry.shape), entry.shape[0]
    if scheme == "float":
        return [count * (4 if entry.dtype == "F32" else 2)]
    sizes = [count, *(rows * size for size in layout.per_row)]
    if scheme == "w8a8-static":
        sizes += [*(rows * size for size in layout.static_per_row), *layout.static_scalars]
    return sizes
