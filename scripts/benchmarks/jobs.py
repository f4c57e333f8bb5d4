"""The conversions that are timed."""

import argparse
from dataclasses import dataclass
from pathlib import Path

from benchmarks.program import REQUANT, Command

THREADS = 2


@dataclass(frozen=True)
class Job:
    title: str
    model: str  # A key of sources.SLICES.
    verb: str
    flags: tuple[str, ...] = ()

    def command(self, source: Path, output: Path) -> Command:
        return [
            REQUANT,
            self.verb,
            source,
            output,
            *self.flags,
            "--threads",
            str(THREADS),
            "--json",
        ]

    def dry_run(self, source: Path, output: Path) -> Command:
        return [*self.command(source, output), "--dry-run"]


W8A8 = ("--scheme", "w8a8", "--method", "rtn")
JOBS = {
    "fp8-bf16": Job("FP8 to BF16", "r1", "convert"),
    "fp8-w8a8": Job("FP8 to W8A8", "r1", "quantize", W8A8),
    "bf16-w8a8": Job("BF16 to W8A8", "qwq", "quantize", W8A8),
}


def add_jobs_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--jobs", nargs="+", choices=JOBS, default=list(JOBS), help="default: all of them"
    )
