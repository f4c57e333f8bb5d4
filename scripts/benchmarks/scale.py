"""Plans R1, ERNIE and Kimi, and compares time and memory at 1x and 10x size, on sparse files."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.jobs import JOBS, Job, add_jobs_option
from benchmarks.markdown import gigabytes, print_table
from benchmarks.measure import measure
from benchmarks.plans import KIMI_RELEASE, R1_RELEASE, Release, plan_rows, sparse_copy
from benchmarks.sources import slice_of, write_sparse


def add_options(parser: argparse.ArgumentParser) -> None:
    add_jobs_option(parser)
    parser.add_argument(
        "--plan-only", action="store_true", help="leave out the 10x runs, which write up to 75 GB"
    )


def run(options: argparse.Namespace) -> None:
    jobs = [JOBS[name] for name in options.jobs]
    for model, release in ("r1", R1_RELEASE), ("kimi", KIMI_RELEASE):
        if own := [job for job in jobs if job.model == model]:
            size = f"{release.tensors:,} tensors in {release.shards} shards"
            print(f"Dry runs on {release.title}: {size}.\n")
            print_table(planning_rows(release, own, options.work))
            print()
    print("Dry runs in each format, with every tensor accounted for.\n")
    print_table(plan_rows(options.work))
    if not options.plan_only:
        print("\nFrom a sparse source to disk, output synced.\n")
        print_table(growth_row(job, times, options) for job in jobs for times in (1, 10))


def planning_rows(release: Release, jobs: list[Job], work: Path) -> Iterator[dict[str, str]]:
    with sparse_copy(release, work) as folder:
        source, output = folder / "source", folder / "output"
        for job in jobs:
            dry_run = measure(job.dry_run(source, output))
            plan = json.loads(dry_run.stdout)
            assert plan["input_bytes"] == release.size, plan
            yield {
                "Job": job.title,
                "Output": f"{plan['tensors']:,} tensors, {gigabytes(plan['output_bytes'])}",
                "Time": f"{dry_run.seconds:.2f} s",
                "Peak RSS": f"{dry_run.peak_mib:.0f} MiB",
            }


def growth_row(job: Job, times: int, options: argparse.Namespace) -> dict[str, str]:
    config = slice_of(job.model, options.tiny, times)
    with TemporaryDirectory(dir=options.work) as folder:
        source, output = Path(folder, "source"), Path(folder, "output")
        write_sparse(source, config, shard_count=config["num_hidden_layers"])
        done = measure(job.command(source, output))
    size = json.loads(done.stdout)["input_bytes"]
    return {
        "Job": job.title,
        "Source": f"{times}x, {gigabytes(size)}",
        "Time": f"{done.seconds:.2f} s",
        "Time per GB": f"{done.seconds / size * 1e9:.2f} s",
        # Unlike the time, this does not depend on how fast the disk is at the moment.
        "CPU time per GB": f"{done.cpu_seconds / size * 1e9:.2f} s",
        "Peak RSS": f"{done.peak_mib:.0f} MiB",
    }
