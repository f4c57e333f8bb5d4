"""Times requant, its peer and dd on 2 GB slices of released models."""

import argparse
import itertools
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.jobs import JOBS, THREADS, add_jobs_option, measure_peer, peer_cells
from benchmarks.markdown import gigabytes, print_table
from benchmarks.measure import Measurement, evict, measure, read_all, time_dd
from benchmarks.program import output_of
from benchmarks.sources import generated, slice_of, write_random

TARGETS = ["disk", "tmpfs"]
CACHE_STATES = ["cached", "cold"]


@dataclass(frozen=True)
class Case:
    """One row of the table."""

    job: str
    source: Path
    cache_state: str
    target: str
    target_folder: Path


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_jobs_option(parser)
    add("--to", nargs="+", choices=TARGETS, default=TARGETS, help="default: both")
    add("--source", nargs="+", choices=CACHE_STATES, default=CACHE_STATES, help="default: both")
    add("--repeats", type=int, default=5, metavar="N", help="of requant and dd (default: 5)")
    add("--tmpfs", type=Path, default="/dev/shm", metavar="DIR", help="default: %(default)s")
    add("--no-peer", action="store_true", help="leave out the peer, which takes most of the time")
    add("--keep", action="store_true", help="keep the generated sources for the next run")


def run(options: argparse.Namespace) -> None:
    with generated_sources(options) as sources:
        print(
            f"{THREADS} threads, output synced. Medians of {options.repeats} interleaved runs,"
            " with their range; the peer runs once.\n"
        )
        print_table(measure_case(case, options) for case in cases(sources, options))


@contextmanager
def generated_sources(options: argparse.Namespace) -> Iterator[dict[str, Path]]:
    """A folder for each model that the chosen jobs read."""
    with ExitStack() as stack:
        yield {
            model: stack.enter_context(
                generated(model, slice_of(model, options.tiny), write_random, options)
            )
            for model in sorted({JOBS[job].model for job in options.jobs})
        }


def cases(sources: dict[str, Path], options: argparse.Namespace) -> Iterator[Case]:
    folders = {"disk": options.work, "tmpfs": options.tmpfs}
    for cache_state, job, target in itertools.product(options.source, options.jobs, options.to):
        yield Case(job, sources[JOBS[job].model], cache_state, target, folders[target])


def measure_case(case: Case, options: argparse.Namespace) -> dict[str, str]:
    with new_output(case) as output:
        plan = json.loads(output_of(JOBS[case.job].dry_run(case.source, output)))
    ours, writes, reads = [], [], []
    for _ in range(options.repeats):  # Interleaved, because a disk's speed drifts.
        ours.append(run_requant(case))
        with new_output(case) as output:
            writes.append(time_dd(output, plan["output_bytes"], direct=case.target == "disk"))
        if case.cache_state == "cold":
            evict(case.source)
            reads.append(read_all(case.source))
    times = [run.seconds for run in ours]
    row = {
        "Job": JOBS[case.job].title,
        "Size": f"{gigabytes(plan['input_bytes'])} to {gigabytes(plan['output_bytes'])}",
        "Source": case.cache_state,
        "To": case.target,
        "requant": spread(times),
        "Peak RSS": f"{max(run.peak_mib for run in ours):.0f} MiB",
        **limit_cells(median(times), writes, reads),
    }
    if options.no_peer:
        return row
    if not JOBS[case.job].has_peer:
        return row | dict.fromkeys(peer_cells(ours[0], 1), "none")
    return row | peer_cells(run_peer(case), median(times))


def limit_cells(ours: float, writes: list[float], reads: list[float]) -> dict[str, str]:
    """The last ratio falls below 1 only if reading overlaps writing."""
    return {
        "dd": spread(writes),
        "requant / dd": f"{ours / median(writes):.2f}",
        "Read alone": spread(reads) if reads else "",
        "requant / (read + dd)": f"{ours / (median(reads) + median(writes)):.2f}" if reads else "",
    }


def run_peer(case: Case) -> Measurement:
    set_page_cache(case)
    with new_output(case) as output:
        return measure_peer(case.job, case.source, output)


def run_requant(case: Case) -> Measurement:
    set_page_cache(case)
    with new_output(case) as output:
        return measure(JOBS[case.job].command(case.source, output))


def set_page_cache(case: Case) -> None:
    if case.cache_state == "cold":
        evict(case.source)
    else:
        read_all(case.source)


@contextmanager
def new_output(case: Case) -> Iterator[Path]:
    with TemporaryDirectory(prefix="requant-", dir=case.target_folder) as folder:
        yield Path(folder) / "output"


def spread(seconds: list[float]) -> str:
    return f"{median(seconds):.2f} s ({min(seconds):.2f}-{max(seconds):.2f})"
