"""The conversions that are timed."""

import argparse
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.measure import Measurement, measure
from benchmarks.program import REQUANT, Command, output_of

THREADS = 2
SCRIPTS = Path(__file__).parents[1]


def requant_command(*arguments: str | Path) -> Command:
    return [REQUANT, *arguments, "--threads", str(THREADS), "--json"]


def measure_peer(job: str, *paths: Path) -> Measurement:
    return measure_self_timed([sys.executable, "-m", "benchmarks.peer", job, *paths])


def measure_modelslim(job: str, *paths: Path) -> Measurement:
    """Installs its environment if that is missing."""
    script = 'source "$0" && use_python modelslim && command -v python'
    python = output_of(["bash", "-c", script, SCRIPTS / "setup.sh"]).strip()
    return measure_self_timed([python, "-m", "benchmarks.modelslim", job, *paths])


def measure_self_timed(command: Command) -> Measurement:
    """Its `seconds` are the peer's own count, which leaves out the imports."""
    done = measure(command)
    return replace(done, seconds=float(done.stdout.splitlines()[-1]), stdout="")


def pinned_version(package: str) -> str:
    files = (SCRIPTS / "requirements").glob("*.txt")
    lines = {line for file in files for line in file.read_text().splitlines()}
    (pin,) = (line for line in lines if line.startswith(f"{package}=="))
    return pin.partition("==")[2]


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
    has_peer: bool = True

    def command(self, source: Path, output: Path) -> Command:
        return requant_command(self.verb, source, output, *self.flags)

    def dry_run(self, source: Path, output: Path) -> Command:
        return [*self.command(source, output), "--dry-run"]


W8A8 = ("--scheme", "w8a8", "--method", "rtn")
W4A8 = ("--scheme", "w4a8", "--method", "rtn", "--engine", "vllm-ascend")
JOBS = {
    "fp8-bf16": Job("FP8 to BF16", "r1", "convert"),
    "fp8-w8a8": Job("FP8 to W8A8", "r1", "quantize", W8A8),
    "fp8-w4a8": Job("FP8 to W4A8", "r1", "quantize", W4A8),
    "bf16-w8a8": Job("BF16 to W8A8", "qwq", "quantize", W8A8),
    "int4-bf16": Job("Kimi's INT4 to BF16", "kimi", "convert"),
    "int4-w8a8": Job("Kimi's INT4 to W8A8", "kimi", "quantize", W8A8),
    # compressed-tensors has no converter for these.
    "fp4-bf16": Job("V4's FP4 and FP8 to BF16", "v4", "convert", has_peer=False),
    "fp4-w8a8": Job("V4's FP4 and FP8 to W8A8", "v4", "quantize", W8A8, has_peer=False),
    "transposed-w8a8": Job("Transposed BF16 to W8A8", "qwen3-vl", "quantize", W8A8, has_peer=False),
    "mxfp4-bf16": Job("gpt-oss's MXFP4 to BF16", "gpt-oss", "convert", has_peer=False),
    "mxfp4-w8a8": Job("gpt-oss's MXFP4 to W8A8", "gpt-oss", "quantize", W8A8, has_peer=False),
}


def add_jobs_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--jobs", nargs="+", choices=JOBS, default=list(JOBS), help="default: all of them"
    )
