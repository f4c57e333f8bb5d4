"""Measures resuming, one part of DeepSeek-R1, and --compress."""

import argparse
import filecmp
import json
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.jobs import JOBS, THREADS, W8A8, requant_command
from benchmarks.markdown import gigabytes, print_table
from benchmarks.measure import Measurement, measure, read_all
from benchmarks.models import download
from benchmarks.plans import R1_RELEASE, sparse_copy
from benchmarks.program import Command, output_of
from benchmarks.shapes import R1
from benchmarks.sources import (
    TINY,
    generated,
    slice_of,
    write_first_layer,
    write_random,
    write_sparse,
)
from benchmarks.speed import spread

Row = dict[str, str]
Options = argparse.Namespace

PARTS = ["resume", "part", "compress"]
KILL_AT = 0.9
MANIFEST = "requant-manifest.json"
R1_JOBS = [JOBS["fp8-bf16"], JOBS["fp8-w8a8"]]
ENCODINGS = {
    "BF16": ("convert", "--dtype", "bf16"),
    "FP16": ("convert", "--dtype", "fp16"),
    "W8A8": ("quantize", *W8A8),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    add("--repeats", type=int, default=3, metavar="N", help="of each conversion (default: 3)")
    add("--keep", action="store_true", help="keep the generated sources for the next run")


def run(options: Options) -> None:
    print(f"{THREADS} threads, sources cached, output synced. Times are medians, with their range.")
    if "resume" in options.parts:
        print(f"\nSIGKILL at {KILL_AT:.0%} of the bytes, or of the layers.\n")
        print_table(resume_rows(options))
    if "part" in options.parts:
        print("\nOne part of the sparse DeepSeek-R1, FP8 to W8A8.\n")
        print_table(part_rows(options))
    if "compress" in options.parts:
        print("\n`--compress` on SmolLM2-360M. Speed and CPU time, by unpacked bytes.\n")
        with smollm2("360M", options) as source:
            rows = [compression_rows(name, source, options) for name in ENCODINGS]
        print_table(writing for writing, _ in rows)
        print()
        print_table(reading for _, reading in rows)


@contextmanager
def new_path(options: Options) -> Iterator[Path]:
    with TemporaryDirectory(dir=options.work) as folder:
        yield Path(folder, "output")


@contextmanager
def smollm2(size: str, options: Options) -> Iterator[Path]:
    model = download(f"HuggingFaceTB/SmolLM2-{'135M' if options.tiny else size}-Instruct")
    with new_path(options) as folder:
        source = write_first_layer(folder, model) if options.tiny else model
        read_all(source)
        yield source


def r1_slice(options: Options) -> AbstractContextManager[Path]:
    return generated("r1", slice_of("r1", options.tiny), write_random, options)


def resume_rows(options: Options) -> Iterator[Row]:
    with r1_slice(options) as source:
        read_all(source)
        pairs = [resume_conversion(source, options) for _ in range(options.repeats)]
    yield resume_row("FP8 to BF16, R1's slice in 100 MB shards", pairs)
    yield resume_row("`calibrate`, SmolLM2-135M, 8 samples", [resume_calibration(options)])


def resume_conversion(source: Path, options: Options) -> tuple[Measurement, Measurement]:
    flags = "--max-shard-size", "100KB" if options.tiny else "100MB"
    with new_path(options) as unbroken, new_path(options) as broken:
        whole = measure(requant_command("convert", source, unbroken, *flags))
        command = requant_command("convert", source, broken, *flags)
        kill_at(command, bytes_written, KILL_AT * json.loads(whole.stdout)["disk_bytes"])
        rest = measure(command)
        assert filecmp.cmp(unbroken / MANIFEST, broken / MANIFEST, shallow=False)
    return whole, rest


def resume_calibration(options: Options) -> tuple[Measurement, Measurement]:
    source = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    layers = json.loads((source / "config.json").read_text())["num_hidden_layers"]
    flags = "--save-every", "0", "--samples", "8", "--seq-len", "8" if options.tiny else "512"
    read_all(source)
    with new_path(options) as unbroken, new_path(options) as broken:
        whole = measure(requant_command("calibrate", source, unbroken, *flags))
        command = requant_command("calibrate", source, broken, *flags)
        kill_at(command, lambda _: layers_saved(broken), round(KILL_AT * layers))
        rest = measure(command)
        assert filecmp.cmp(unbroken, broken, shallow=False)
    return whole, rest


def kill_at(command: Command, gauge: Callable[[int], float], limit: float) -> None:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and gauge(process.pid) < limit:
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL, "the run ended before it could be killed"


def bytes_written(pid: int) -> float:
    words = Path(f"/proc/{pid}/io").read_text().split()
    return int(words[words.index("wchar:") + 1])


def layers_saved(statistics: Path) -> float:
    """The fourth word of a resume point counts sublayers, two to a layer."""
    resume_point = statistics.with_suffix(".resume")
    if not resume_point.exists():
        return 0
    with resume_point.open("rb") as file:
        return int.from_bytes(file.read(32)[24:], "little") / 2


def resume_row(title: str, pairs: list[tuple[Measurement, Measurement]]) -> Row:
    return {
        "Job": title,
        "Whole run": spread([whole.seconds for whole, _ in pairs]),
        "Resumed": spread([rest.seconds for _, rest in pairs]),
        "Share": f"{median(rest.seconds / whole.seconds for whole, rest in pairs):.1%}",
        "Of CPU time": f"{median(b.cpu_seconds / a.cpu_seconds for a, b in pairs):.1%}",
    }


@contextmanager
def narrow_r1(options: Options) -> Iterator[Path]:
    """A sparse model with all of R1's tensors and shards, at a few hundred times fewer bytes."""
    config = R1 | TINY | ({"n_routed_experts": 8, "vocab_size": 4096} if options.tiny else {})
    with new_path(options) as source:
        write_sparse(source, config, 8 if options.tiny else R1_RELEASE.shards)
        yield source


@contextmanager
def whole_r1(options: Options) -> Iterator[Path]:
    if options.tiny:
        with narrow_r1(options) as source:
            yield source
    else:
        with sparse_copy(R1_RELEASE, options.work) as folder:
            yield folder / "source"


def part_rows(options: Options) -> Iterator[Row]:
    part = f"1/{R1_RELEASE.shards}"
    with whole_r1(options) as source:
        for name in "compressed-tensors", "ascend":
            with new_path(options) as output:
                flags = *W8A8, "--format", name, "--part", part
                done = measure(requant_command("quantize", source, output, *flags))
            yield {
                "Format": name,
                "Part": part,
                "Written": gigabytes(json.loads(done.stdout)["pending_bytes"]),
                "Time": f"{done.seconds:.1f} s",
                "Peak RSS": f"{done.peak_mib:.0f} MiB",
            }


def compression_rows(name: str, source: Path, options: Options) -> tuple[Row, Row]:
    """A row for writing and one for reading."""
    verb, *flags = ENCODINGS[name]
    with new_path(options) as plain, new_path(options) as packed, new_path(options) as stock:
        output_of(requant_command(verb, source, plain, *flags))
        output_of(requant_command(verb, source, packed, *flags, "--compress"))
        (shard,), (ours,) = plain.glob("*.safetensors"), packed.glob("*.zst")
        size = shard.stat().st_size
        zstd: Command = ["zstd", "-1", f"-T{THREADS}", shard, "-o"]
        output_of([*zstd, stock])

        def rate(command: Callable[[Path], Command]) -> str:
            runs = repeat(command, [shard, ours], options)
            wall = size / 1e6 / median(done.seconds for done in runs)
            cpu = median(done.cpu_seconds for done in runs) / (size / 1e9)
            return f"{wall:,.0f} MB/s, {cpu:.2f} s/GB"

        writing = {
            "Output": f"{name}, {gigabytes(size)}",
            "Ratio": f"{ours.stat().st_size / size:.3f}",
            "`zstd -1`'s": f"{stock.stat().st_size / size:.3f}",
            "Plain run": rate(lambda to: requant_command(verb, source, to, *flags)),
            "`--compress`": rate(
                lambda to: requant_command(verb, source, to, *flags, "--compress")
            ),
            f"`zstd -1 -T{THREADS}` alone": rate(lambda to: [*zstd, to]),
        }
        return writing, {
            "Input": name,
            "`verify`, plain": rate(lambda _: requant_command("verify", plain)),
            "`verify`, packed": rate(lambda _: requant_command("verify", packed)),
            "`convert`, plain": rate(lambda to: requant_command("convert", plain, to)),
            "`convert`, packed": rate(lambda to: requant_command("convert", packed, to)),
            "`zstd -t`": rate(lambda _: ["zstd", "-t", ours]),
        }


def repeat(
    command: Callable[[Path], Command], cached: list[Path], options: Options
) -> list[Measurement]:
    """`command` is given a new path to write to."""
    runs = []
    for _ in range(options.repeats):
        for file in cached:
            file.read_bytes()
        with new_path(options) as output:
            runs.append(measure(command(output)))
    return runs
