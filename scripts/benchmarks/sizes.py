"""Measures KL against size for `--max-size`, beside a mix by hand and the peers' folders."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import accuracy
from benchmarks.chart import Point, write_plot
from benchmarks.folders import header_of
from benchmarks.jobs import requant_command
from benchmarks.maker import Maker
from benchmarks.markdown import print_table
from benchmarks.measure import measure
from benchmarks.models import download, load_tokenizer
from benchmarks.program import requant
from benchmarks.recipes import RECIPES, w4a8, w4a16
from benchmarks.sources import write_first_layer

EVERY_OTHER = r"re:model\.layers\.\d*[02468]\."


@dataclass(frozen=True)
class Case:
    floor: tuple[str, ...]
    by_hand: str  # For --layer.
    peers: list[str]


CASES = {
    "135M": Case(
        w4a16("").flags,
        rf"{EVERY_OTHER}.*_proj=w8a16",
        ["gptq-w4a16", "autoround-w4a16", "modelslim"],
    ),
    "granite": Case(
        w4a8("").flags,
        rf"{EVERY_OTHER}.*experts.*=w8a8",
        ["modelslim-w4a8", "smoothquant-experts"],
    ),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--models", nargs="+", choices=CASES, default=list(CASES), help="default: all")
    add("--method", choices=["smooth", "best"], default="best", help="default: %(default)s")
    add(
        "--shares",
        nargs="+",
        type=float,
        default=[0, 0.4, 1, 1.5],
        help="sizes, from 0 for the floor to 1 for the mix by hand (default: %(default)s)",
    )
    accuracy.add_text_options(parser)
    add("--chart", type=Path, metavar="FILE", help="also draw the points, as SVG")


def run(options: argparse.Namespace) -> None:
    print(
        f"--method {options.method}. KL is by `requant eval`, on {options.windows} windows, in"
        " thousandths of a nat per token. A peer's F32 weights count as 16-bit."
    )
    plots = {}
    for model in options.models:
        print(f"\n### {accuracy.MODELS[model]}\n")
        with TemporaryDirectory(dir=options.work) as scratch:
            plots[accuracy.MODELS[model]] = compare(model, Path(scratch), options)
    if options.chart:
        write_plot(options.chart, plots)


def compare(model: str, scratch: Path, options: argparse.Namespace) -> list[Point]:
    source = download(accuracy.MODELS[model])
    if options.tiny:
        source = write_first_layer(scratch / "source", source)
    length = accuracy.sample_length(options)
    maker = Maker(source, accuracy.kept_folder(model, options), scratch, length, options.samples)
    names, folders, times = zip(*outputs_of(CASES[model], maker, options), strict=True)
    windows = accuracy.measuring_windows(load_tokenizer(source), options)
    _, *kls = accuracy.own_kls([source, *folders], windows, scratch)
    points = [
        Point(name, served_bytes(folder) / 1e6, kl * 1000)
        for name, folder, kl in zip(names, folders, kls, strict=True)
    ]
    print_table(
        {"Recipe": point.name, "MB": f"{point.x:.1f}", "KL": f"{point.y:.1f}", "CPU time": time}
        for point, time in zip(points, times, strict=True)
    )
    return points


def outputs_of(
    case: Case, maker: Maker, options: argparse.Namespace
) -> Iterator[tuple[str, Path, str]]:
    """Each one's name, folder and CPU time."""
    flags = (*case.floor, "--method", options.method, *maker.length_flag)
    by_hand = ("--layer", case.by_hand)
    least, mixed = (
        requant("quantize", maker.source, maker.scratch / "plan", *flags, *more, "--dry-run")
        for more in [(), by_hand]
    )
    spare = mixed["shard_bytes"] - least["shard_bytes"]
    runs = [("requant: every other layer", by_hand)] + [
        ("requant: `--max-size`", ("--max-size", str(least["shard_bytes"] + int(share * spare))))
        for share in options.shares
    ]
    for number, (name, more) in enumerate(runs):
        folder = maker.scratch / str(number)
        cost = measure(requant_command("quantize", maker.source, folder, *flags, *more))
        yield name, folder, f"{cost.cpu_seconds:.0f} s"
    for peer in [] if options.tiny else case.peers:
        yield RECIPES[peer].title, maker.make(peer).folder, ""


def served_bytes(folder: Path) -> int:
    total = 0
    for shard in folder.glob("*.safetensors"):
        for name, entry in json.loads(header_of(shard)).items():
            start, end = entry.get("data_offsets", (0, 0))
            is_wide = entry.get("dtype") == "F32" and name.endswith((".weight", ".weight_scale"))
            total += (end - start) // (2 if is_wide else 1)
    return total
