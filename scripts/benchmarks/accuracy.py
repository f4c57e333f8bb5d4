"""Compares the error of requant's W8A8 with llm-compressor's on two SmolLM2 models."""

import argparse
import json
import shutil
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.jobs import THREADS, measure_peer, requant_command
from benchmarks.judge import Judge, Verdict, WindowScore, digest, mean_kl, perplexity, top1
from benchmarks.markdown import print_table
from benchmarks.measure import Measurement, measure
from benchmarks.models import download, load_tokenizer
from benchmarks.program import Command, output_of
from benchmarks.recipes import RECIPES, Ours
from benchmarks.samples import Sample, built_in_texts, is_chinese, spread_windows, write_samples
from benchmarks.sources import write_first_layer

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}
ENGLISH_WINDOWS = 4
CHINESE_WINDOWS = 2
PEER_SAMPLES = 16
PARTS = [slice(ENGLISH_WINDOWS), slice(ENGLISH_WINDOWS, None), slice(None)]


@dataclass(frozen=True)
class Output:
    """A quantized folder, and what it took to make."""

    folder: Path
    cost: Measurement


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=list(MODELS), help="default: both")
    add("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES), help="default: all")
    for language in "english", "chinese":
        add(f"--{language}", type=Path, metavar="FILE", help="to measure on (default: built-in)")
    add("--cross-check", action="store_true", help="add the KL that `requant eval` finds")


def run(options: argparse.Namespace) -> None:
    length = sample_length(options)
    print(
        f"Judged by transformers in F32, on {ENGLISH_WINDOWS} English and {CHINESE_WINDOWS} Chinese"
        f" windows of {length} tokens; cells give English / Chinese / both. KL is from the source,"
        f" in thousandths of a nat per token. llm-compressor calibrates on the first {PEER_SAMPLES}"
        f" samples of the built-in text. {THREADS} threads."
    )
    for size in options.models:
        print(f"\n### {MODELS[size]}\n")
        with TemporaryDirectory(dir=options.work) as scratch:
            compare(size, Path(scratch), options)


def sample_length(options: argparse.Namespace) -> int:
    return 16 if options.tiny else 512


def compare(size: str, scratch: Path, options: argparse.Namespace) -> None:
    source = download(MODELS[size])
    if options.tiny:
        source = write_first_layer(scratch / "source", source)
    kept = options.work / f"{'tiny-' if options.tiny else ''}accuracy-{size}"
    windows = measuring_windows(load_tokenizer(source), options)
    maker = Maker(source, kept, scratch, sample_length(options))
    outputs = {name: maker.make(name) for name in with_rivals(options.recipes)}
    rows = judged_rows(Judge(source, windows, kept / "verdicts"), outputs)
    if options.cross_check:
        folders = [source, *(output.folder for output in outputs.values())]
        for row, kl in zip(rows, own_kls(folders, windows, scratch), strict=True):
            row["KL by `requant eval`"] = f"{kl * 1000:.1f}"
    print_table(rows)


def with_rivals(names: list[str]) -> list[str]:
    rivals = [recipe.rival for recipe in map(RECIPES.get, names) if isinstance(recipe, Ours)]
    return [name for name in RECIPES if name in names + rivals]


def measuring_windows(tokenizer: Any, options: argparse.Namespace) -> list[Sample]:
    def windows_of(file: Path | None, count: int, chinese: bool) -> list[Sample]:
        built_in = [text for text in texts if is_chinese(text) == chinese]
        text = file.read_text(encoding="utf-8") if file else "\n\n".join(built_in)
        return spread_windows(tokenizer.encode(text, verbose=False), count, sample_length(options))

    texts = built_in_texts("evaluation", tokenizer)
    english = windows_of(options.english, ENGLISH_WINDOWS, chinese=False)
    return english + windows_of(options.chinese, CHINESE_WINDOWS, chinese=True)


@dataclass
class Maker:
    """Quantizes one model. The peer's folders are kept; ours are made anew in `scratch`."""

    source: Path
    kept: Path
    scratch: Path
    sample_length: int

    def make(self, name: str) -> Output:
        recipe = RECIPES[name]
        return self.ours(name, recipe) if isinstance(recipe, Ours) else self.peers(name)

    def ours(self, name: str, recipe: Ours) -> Output:
        folder = self.scratch / name
        stats: Command = ["--stats", self.stats] if recipe.uses_stats else []
        command = requant_command("quantize", self.source, folder, *recipe.flags, *stats)
        return Output(folder, measure(command))

    @cached_property
    def stats(self) -> Path:
        file = self.scratch / "stats"
        length = ("--seq-len", str(self.sample_length))
        done = measure(requant_command("calibrate", self.source, file, *length))
        print(
            f"`requant calibrate` on {json.loads(done.stdout)['tokens']:,} tokens:"
            f" {done.seconds:.1f} s ({done.cpu_seconds:.0f} s of CPU), {done.peak_mib:.0f} MiB."
            " The calibrated rows share it, and leave it out of their time and memory.\n",
            flush=True,
        )
        return file

    def peers(self, name: str) -> Output:
        tokenizer = load_tokenizer(self.source)
        texts = built_in_texts("calibration", tokenizer)
        samples = [tokenizer.encode(text)[: self.sample_length] for text in texts[:PEER_SAMPLES]]
        folder = self.kept / f"{name}-{digest([samples, version('llmcompressor')])}"
        record = folder / "cost.json"  # Written last: a folder that has it is whole.
        if not record.exists():
            print(f"Making {folder}", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            text = write_samples(self.scratch / "calibration.jsonl", samples)
            record.write_text(json.dumps(asdict(measure_peer(name, self.source, folder, text))))
        return Output(folder, Measurement(**json.loads(record.read_text())))


def judged_rows(judge: Judge, outputs: dict[str, Output]) -> list[dict[str, str]]:
    rows = [table_row("Source", judge.verdict_on(judge.source), None, None)]
    verdicts = {name: judge.verdict_on(output.folder) for name, output in outputs.items()}
    for name, output in outputs.items():
        recipe = RECIPES[name]
        rival = verdicts[recipe.rival] if isinstance(recipe, Ours) else None
        rows.append(table_row(recipe.title, verdicts[name], rival, output.cost))
    return rows


def table_row(
    title: str, verdict: Verdict, rival: Verdict | None, cost: Measurement | None
) -> dict[str, str]:
    counts = sorted(verdict["projections"].items())
    return {
        "Recipe": title,
        "Projections": ", ".join(f"{count} {kind}" for kind, count in counts),
        "KL": cell([kl * 1000 for kl in by_language(mean_kl, verdict)], ".1f"),
        "KL / peer's": cell(kl_ratios(verdict, rival), ".2f") if rival else "",
        "Perplexity": cell(by_language(perplexity, verdict), ".2f"),
        "Top-1, %": cell([share * 100 for share in by_language(top1, verdict)], ".1f"),
        "Time": f"{cost.seconds:.1f} s" if cost else "",
        "Peak RSS": f"{cost.peak_mib:.0f} MiB" if cost else "",
    }


def by_language(metric: Callable[[list[WindowScore]], float], verdict: Verdict) -> list[float]:
    return [metric(verdict["windows"][part]) for part in PARTS]


def kl_ratios(verdict: Verdict, rival: Verdict) -> list[float]:
    pairs = zip(by_language(mean_kl, verdict), by_language(mean_kl, rival), strict=True)
    return [ours / theirs for ours, theirs in pairs]


def cell(values: list[float], style: str) -> str:
    return " / ".join(format(value, style) for value in values)


def own_kls(folders: list[Path], windows: list[Sample], scratch: Path) -> list[float]:
    """What `requant eval` finds for each folder, against the first."""
    text = write_samples(scratch / "windows.jsonl", windows)
    result = json.loads(output_of(requant_command("eval", *folders, "--text", text)))
    assert result["tokens"] == sum(map(len, windows)), result["tokens"]
    return [model["kl"] for model in result["models"]]
