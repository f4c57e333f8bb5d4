"""Compares the error of requant's schemes with its peers' on SmolLM2 models and on Granite."""

import argparse
import json
from collections.abc import Callable
from itertools import zip_longest
from pathlib import Path
from statistics import mean, stdev
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.chart import Row, write_chart
from benchmarks.jobs import THREADS, requant_command
from benchmarks.judge import Judge, Verdict, WindowScore, mean_kl, perplexity, projections_in, top1
from benchmarks.maker import PEER_SAMPLES, Maker, Output
from benchmarks.markdown import print_table
from benchmarks.measure import Measurement
from benchmarks.models import download, load_tokenizer
from benchmarks.program import output_of
from benchmarks.recipes import RECIPES, RECIPES_BY_MODEL, SPARED_PEER, rivals_of
from benchmarks.samples import Sample, built_in_texts, is_chinese, spread_windows, write_samples
from benchmarks.sources import write_first_layer
from benchmarks.word_pairs import pair_lists

MODELS = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}


def english_among(windows: int) -> int:
    return 2 * windows // 3


def add_text_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    for language in "english", "chinese":
        add(f"--{language}", type=Path, metavar="FILE", help="to measure on (default: built-in)")
    add("--windows", type=int, default=6, help="two thirds English (default: %(default)s)")
    add("--samples", type=int, help="the most that anyone calibrates on")


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=list(MODELS), help="default: all")
    add("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES), help="default: all")
    add_text_options(parser)
    add("--word-pairs", type=Path, metavar="FILE", help="add a task score: see word_pairs.py")
    add("--cross-check", action="store_true", help="add the KL that `requant eval` finds")
    add("--chart", type=Path, metavar="FILE", help="also draw the dynamic rows, as SVG")


def run(options: argparse.Namespace) -> None:
    length = sample_length(options)
    print(
        f"Judged by transformers in F32, on {options.windows} windows of {length} tokens; cells"
        " give English / Chinese / both. KL is from the source, in thousandths of a nat per token,"
        " and each is divided by the lowest among the peers of its scheme, with the standard error"
        f" over the windows. The peers calibrate on at most {PEER_SAMPLES} samples of the"
        " built-in text. Time and memory include calibration, and the peers' CPU time their"
        f" imports. {THREADS} threads."
    )
    tables = {}
    for model in options.models:
        print(f"\n### {MODELS[model]}\n")
        if not chosen_recipes(model, options.recipes):
            print("None of these recipes is for this model.")
            continue
        with TemporaryDirectory(dir=options.work) as scratch:
            tables[MODELS[model]] = compare(model, Path(scratch), options)
        print_table(tables[MODELS[model]])
    if options.chart:
        write_chart(options.chart, tables)


def sample_length(options: argparse.Namespace) -> int:
    return 16 if options.tiny else 512


def kept_folder(model: str, options: argparse.Namespace) -> Path:
    return Path(options.work, f"{'tiny-' if options.tiny else ''}accuracy-{model}")


def compare(model: str, scratch: Path, options: argparse.Namespace) -> list[Row]:
    source = download(MODELS[model])
    if options.tiny:
        source = write_first_layer(scratch / "source", source)
    kept, tokenizer = kept_folder(model, options), load_tokenizer(source)
    windows = measuring_windows(tokenizer, options)
    task = pair_lists(options.word_pairs, tokenizer) if options.word_pairs else []
    maker = Maker(source, kept, scratch, sample_length(options), options.samples)
    outputs = {name: maker.make(name) for name in chosen_recipes(model, options.recipes)}
    rows = judged_rows(Judge(source, windows, kept / "verdicts", task), outputs)
    if options.cross_check:
        folders = [source, *(output.folder for output in outputs.values())]
        for row, kl in zip_longest(rows, own_kls(folders, windows, scratch)):
            row["KL by `requant eval`"] = "" if kl is None else f"{kl * 1000:.1f}"
    return rows


def chosen_recipes(model: str, asked: list[str]) -> list[str]:
    """Those that are for this model, and their rivals."""
    offered = RECIPES_BY_MODEL[model]
    rivals = [rival for name in asked if name in offered for rival in rivals_of(name, offered)]
    return [name for name in offered if name in asked + rivals]


def measuring_windows(tokenizer: Any, options: argparse.Namespace) -> list[Sample]:
    def windows_of(file: Path | None, count: int, chinese: bool) -> list[Sample]:
        built_in = [text for text in texts if is_chinese(text) == chinese]
        text = file.read_text(encoding="utf-8") if file else "\n\n".join(built_in)
        return spread_windows(tokenizer.encode(text, verbose=False), count, sample_length(options))

    texts = built_in_texts("evaluation", tokenizer)
    english = windows_of(options.english, english_among(options.windows), chinese=False)
    return english + windows_of(options.chinese, options.windows - len(english), chinese=True)


def judged_rows(judge: Judge, outputs: dict[str, Output]) -> list[dict[str, str]]:
    rows = [table_row("Source", judge.verdict_on(judge.source), [], None)]
    verdicts = {name: judge.verdict_on(output.folder) for name, output in outputs.items()}
    allowances = {}
    for name, output in outputs.items():
        counts = verdicts[name]["projections"]
        if RECIPES[name].group != "static":  # Projections that ran in float would flatter a row.
            assert counts.get("float", 0) == len(output.spared), (name, counts)
            assert sum(counts.values()) == projections_in(judge.source), (name, counts)
        rivals = [verdicts[rival] for rival in rivals_of(name, outputs)]
        if output.spared and SPARED_PEER in rivals_of(name, outputs):
            allowances[output.spared] = judge.verdict_on(outputs[SPARED_PEER].folder, output.spared)
            rivals.append(allowances[output.spared])
        rows.append(table_row(RECIPES[name].title, verdicts[name], rivals, output.cost))
    for spared, verdict in allowances.items():
        title = f"{RECIPES[SPARED_PEER].title}, unrounded inputs in {', '.join(spared)}"
        rows.append(table_row(title, verdict, [], None))
    return rows


def table_row(
    title: str, verdict: Verdict, rivals: list[Verdict], cost: Measurement | None
) -> dict[str, str]:
    counts = sorted(verdict["projections"].items())
    return {
        "Recipe": title,
        "Projections": ", ".join(f"{count} {kind}" for kind, count in counts),
        "KL": cell([kl * 1000 for kl in by_language(mean_kl, verdict)], ".1f"),
        "KL / best peer's": ratio_cell(verdict, rivals) if rivals else "",
        "Perplexity": cell(by_language(perplexity, verdict), ".2f"),
        "Top-1, %": cell([share * 100 for share in by_language(top1, verdict)], ".1f"),
        "Task, %": f"{100 * mean(verdict['marks']):.1f}" if verdict["marks"] else "",
        "CPU time": f"{cost.cpu_seconds:.1f} s" if cost else "",
        "Peak RSS": f"{cost.peak_mib:.0f} MiB" if cost else "",
    }


def by_language(metric: Callable[[list[WindowScore]], float], verdict: Verdict) -> list[float]:
    windows = verdict["windows"]
    english = english_among(len(windows))
    return [metric(part) for part in (windows[:english], windows[english:], windows)]


def kl_ratios(verdict: Verdict, rivals: list[Verdict]) -> list[float]:
    parts = zip(*(by_language(mean_kl, each) for each in [verdict, *rivals]), strict=True)
    return [ours / min(theirs) for ours, *theirs in parts]


def ratio_cell(verdict: Verdict, rivals: list[Verdict]) -> str:
    """The standard error is that of a ratio of means, over paired windows."""
    ratios, ours = kl_ratios(verdict, rivals), verdict["windows"]
    theirs = min((rival["windows"] for rival in rivals), key=mean_kl)
    residuals = [a["kl"] - ratios[-1] * b["kl"] for a, b in zip(ours, theirs, strict=True)]
    error = stdev(residuals) / len(residuals) ** 0.5 / mean_kl(theirs)
    return f"{cell(ratios, '.2f')} ± {error:.2f}"


def cell(values: list[float], style: str) -> str:
    return " / ".join(format(value, style) for value in values)


def own_kls(folders: list[Path], windows: list[Sample], scratch: Path) -> list[float]:
    """What `requant eval` finds for each folder, against the first."""
    text = write_samples(scratch / "windows.jsonl", windows)
    count = "--samples", str(len(windows))
    result = json.loads(output_of(requant_command("eval", *folders, "--text", text, *count)))
    assert result["tokens"] == sum(map(len, windows)), result["tokens"]
    return [model["kl"] for model in result["models"]]
