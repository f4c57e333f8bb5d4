"""The conversions that are timed."""

import argparse
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.measure import Measurement, measure
from benchmarks.program import REQUANT, Command

THREADS = 2


def requant_command(*arguments: str | Path) -> Command:
    return [REQUANT, *arguments, "--threads", str(THREADS), "--json"]


def measure_peer(job: str, *paths: Path) -> Measurement:
    """Its `seconds` are the peer's own count, which leaves out the imports."""
    done = measure([sys.executable, "-m", "benchmarks.peer", job, *paths])
    return replace(done, seconds=float(done.stdout.splitlines()[-1]), stdout="")


def peer_cells(peer: Measurement, our_seconds: float) -> dict[str, str]:
    return {
        "Peer": f"{peer.seconds:.1f} s",
        "Peer's RSS": f"{peer.peak_mib:.0f} MiB",
        "Peer / requant": f"{peer.seconds / our_seconds:.1f}",
    }


@dataclass(frozen=True)
class Job:
    title: str
    model: str  # A key of sources.SLICES.
    verb: str
    flags: tuple[str, ...] = ()

    def command(self, source: Path, output: Path) -> Command:
        return requant_command(self.verb, source, output, *self.flags)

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
