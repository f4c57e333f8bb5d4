"""Simulates calibration on many cores, from traces of a layer of QwQ and of DeepSeek-R1."""

import argparse
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.experts import LAYER, random_text
from benchmarks.markdown import print_table
from benchmarks.measure import read_all
from benchmarks.program import REQUANT, Command, output_of
from benchmarks.replay import ADDRESS_LOCK, Trace, read_trace, replay
from benchmarks.sources import TINY, generated, slice_of, write_pooled, write_repeated

MODELS = ["qwq", "r1"]
METHODS = ["smooth", "best"]
TRACER = REQUANT.with_name("requant-trace")


@dataclass(frozen=True)
class Case:
    source: Path
    flags: list[str]
    scratch: Path

    def run(self, launcher: Command, threads: int, *flags: str) -> str:
        with TemporaryDirectory(dir=self.scratch) as folder:
            command: Command = [*launcher, "quantize", self.source, Path(folder, "output")]
            return output_of([*command, *self.flags, "--threads", str(threads), "--json", *flags])

    def record(self, file: Path, threads: int) -> None:
        """The cap is that of a host with so many cores; one thread touches little of it."""
        self.run(["env", f"TRACE_FILE={file}", TRACER], threads, "--max-memory", "256G")

    def trace(self, threads: int) -> Trace:
        files = self.scratch / "first", self.scratch / "second"
        read_all(self.source)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda file: self.record(file, threads), files))
        return read_trace(*files)

    def real_seconds(self, threads: int) -> float:
        seconds: float = json.loads(self.run([REQUANT], threads))["calibration"]["seconds"]
        return seconds


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=MODELS, help="default: both")
    add("--methods", nargs="+", choices=METHODS, default=METHODS, help="default: both")
    add("--workers", nargs="+", type=int, default=[16, 64, 192], help="default: %(default)s")
    add("--samples", type=int, default=32, help="of 512 tokens each (default: %(default)s)")
    add("--no-check", action="store_true", help="leave out the real runs on one and two cores")
    add("--one-cut", action="store_true", help="replay the tasks of the most workers on all")
    add("--keep", action="store_true", help="keep the generated sources for the next run")


def run(options: argparse.Namespace) -> None:
    output_of(["ninja", "-C", TRACER.parent, TRACER.name])
    print(f"Simulated. One random layer, cached, on {options.samples} x 512 tokens.\n")
    print_table(row for model in options.models for row in rows_for(model, options))


def rows_for(model: str, options: argparse.Namespace) -> Iterator[dict[str, str]]:
    if model == "qwq":
        config = slice_of("qwq", options.tiny) | {"num_hidden_layers": 1}
        sources = generated("qwq-1", config, write_repeated, options)
    else:
        config = LAYER | TINY if options.tiny else LAYER
        sources = generated("r1-layer", config, write_pooled, options)
    with sources as source, TemporaryDirectory(dir=options.work) as scratch:
        text = random_text(Path(scratch), config, options.samples)
        for method in options.methods:
            case = Case(source, [*text, "--method", method], Path(scratch))
            yield {"Layer": f"{model}, `{method}`"} | cells_for(case, options)


def cells_for(case: Case, options: argparse.Namespace) -> dict[str, str]:
    """Efficiency is one worker's time over that of all, so smaller tasks' overhead counts. One
    worker could run any of the traces, so it gets the quickest."""
    single = case.trace(1)
    checks = {}
    if not options.no_check:
        ratios = (
            single.seconds / case.real_seconds(1),
            replay(case.trace(2), 2) / case.real_seconds(2),
        )
        checks["Replay / real, on 1 and 2"] = ", ".join(f"{ratio:.2f}" for ratio in ratios)
    finest = case.trace(max(options.workers)) if options.one_cut else None
    traces = {workers: finest or case.trace(workers) for workers in options.workers}
    alone = min(trace.seconds for trace in (single, *traces.values()))
    cells = {"1 worker": f"{alone:.1f} s"} | checks
    for workers, trace in traces.items():
        seconds, unlocked = replay(trace, workers), replay(trace, workers, (ADDRESS_LOCK,))
        cells[f"{workers}: time, efficiency (with free writes), traffic"] = (
            f"{seconds:.2f} s, {alone / workers / seconds:.2f} ({alone / workers / unlocked:.2f}), "
            f"{trace.moved_bytes / seconds / 1e9:.0f} GB/s"
        )
    return cells
