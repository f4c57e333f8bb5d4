"""Calibrates and writes one full-size layer of DeepSeek-R1, and estimates the whole model."""

import argparse
import json
import math
import random
import statistics
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors.torch import load_file

from benchmarks.jobs import THREADS, requant_command
from benchmarks.markdown import gigabytes, print_table
from benchmarks.measure import Measurement, evict, measure, read_all, time_dd
from benchmarks.rates import measure_rates
from benchmarks.samples import write_samples
from benchmarks.shapes import R1, Config, entries_of, with_scales
from benchmarks.sources import TINY, generated, write_pooled

LENGTH = 512
DEFAULT_TOKENS = 32 * LENGTH  # requant's own default.
LAYER = R1 | {
    "vocab_size": 4096,
    "num_hidden_layers": 1,
    "first_k_dense_replace": 0,
    "num_nextn_predict_layers": 0,
}
# Memory depends on the widths and not on the number of experts, and a dense layer is the widest.
EACH_KIND = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 16}
BEST_W4A8 = ("--scheme", "w4a8", "--method", "best", "--engine", "vllm-ascend")


@dataclass(frozen=True)
class Limits:
    """What the machine needs for the layer at best, in seconds."""

    products: float
    reading: float
    writing: float
    rate: float  # Of products, in FLOP per second.

    @property
    def total(self) -> float:
        return self.products + self.reading + self.writing


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--samples", type=int, default=4, help=f"of {LENGTH} tokens each (default: %(default)s)")
    add("--keep", action="store_true", help="keep the generated source, 11.6 GB, for the next run")
    add("--best", action="store_true", help="also time `--method best`")
    add("--best-w4a8", action="store_true", help="only measure the memory of that method")


def run(options: argparse.Namespace) -> None:
    (measure_best if options.best_w4a8 else measure_layer)(options)


def measure_best(options: argparse.Namespace) -> None:
    config = LAYER | EACH_KIND | (TINY if options.tiny else {})
    with (
        generated("r1-kinds", config, write_pooled, options) as source,
        TemporaryDirectory(dir=options.work) as scratch,
    ):
        flags = [*BEST_W4A8, *random_text(Path(scratch), config, options.samples)]
        done = measure(requant_command("quantize", source, Path(scratch, "output"), *flags))
    print(f"A dense layer and a mixture of R1's widths, {options.samples * LENGTH:,} tokens.\n")
    print_table([{"CPU time": f"{done.cpu_seconds:.0f} s", "Peak RSS": f"{done.peak_mib:.0f} MiB"}])


def measure_layer(options: argparse.Namespace) -> None:
    config = LAYER | TINY if options.tiny else LAYER
    tokens = options.samples * LENGTH
    print(
        f"A random layer of {'a tiny' if options.tiny else 'the full'} R1 shape, "
        f"{gigabytes(size_of(config))} in block FP8, not cached. "
        f"{tokens:,} tokens, {THREADS} threads.\n"
    )
    with generated("r1-layer", config, write_pooled, options) as source:
        before = max(measure_rates())
        done, loads = quantize(source, config, options)
        rate = max(before, *measure_rates())
        best = quantize(source, config, options, "--method", "best")[0] if options.best else None
        evict(source)
        reading = read_all(source)
    writing = time_writing(json.loads(done.stdout)["output_bytes"], options.work)
    limits = Limits(operations(config, tokens) / rate, reading, writing, rate)
    print_table([layer_row(done, limits, loads)])
    if best:
        ratio = best.seconds / done.seconds
        print(f"\n`best`: {best.seconds:.0f} s, {ratio:.2f} times that; {best.peak_mib:.0f} MiB.")
    print(f"\nAn estimate from that, for all of R1 and the default {DEFAULT_TOKENS:,} tokens.\n")
    print_table([estimate_row(done, limits, config)])


def random_text(folder: Path, config: Config, count: int) -> list[str]:
    """Writes the samples, and returns the flags that name them."""
    generator, vocabulary = random.Random(0), range(config["vocab_size"])
    samples = (generator.choices(vocabulary, k=LENGTH) for _ in range(count))
    return ["--calib", str(write_samples(folder / "text.jsonl", samples)), "--samples", str(count)]


def quantize(
    source: Path, config: Config, options: argparse.Namespace, *more: str
) -> tuple[Measurement, list[float]]:
    """Also returns how many tokens each expert saw."""
    with TemporaryDirectory(dir=options.work) as scratch:
        output, flags = Path(scratch, "output"), random_text(Path(scratch), config, options.samples)
        evict(source)
        done = measure(requant_command("quantize", source, output, *flags, *more))
        found = load_file(output / ".requant" / "statistics.safetensors")
    assert json.loads(done.stdout)["calibration"]["tokens"] == options.samples * LENGTH
    experts = range(config["n_routed_experts"])
    names = (f"model.layers.0.mlp.experts.{number}.down_proj.summary" for number in experts)
    return done, [found[name][-1].item() for name in names]


def time_writing(size: int, work: Path) -> float:
    """The faster way."""
    times = []
    for direct in (False, True):
        with TemporaryDirectory(dir=work) as scratch:
            times.append(time_dd(Path(scratch, "zeros"), size, direct))
    return min(times)


def size_of(config: Config) -> int:
    return sum(entry.size for entry in with_scales(entries_of(config)))


def operations(config: Config, tokens: int) -> float:
    """Of the linear layers that a token passes. The prediction layer is not run."""
    share: float = config["num_experts_per_tok"] / config["n_routed_experts"]
    active = sum(
        math.prod(entry.shape) * (share if ".experts." in entry.name else 1)
        for entry in entries_of(config | {"num_nextn_predict_layers": 0})
        if entry.name.startswith("model.layers.") and len(entry.shape) == 2
    )
    return 2 * active * tokens


def layer_row(done: Measurement, limits: Limits, loads: list[float]) -> dict[str, str]:
    spread = min(loads), statistics.median(loads), max(loads)
    return {
        "Tokens per expert: least, median, most": ", ".join(f"{load:.0f}" for load in spread),
        "GEMM": f"{limits.products:.1f} s at {limits.rate / 1e9:.0f} GFLOP/s",
        "Read": f"{limits.reading:.1f} s",
        "Write": f"{limits.writing:.1f} s",
        "`requant quantize`": f"{done.seconds:.1f} s",
        "Of that, calibration": f"{json.loads(done.stdout)['calibration']['seconds']:.1f} s",
        "Peak RSS": f"{done.peak_mib:.0f} MiB",
        "quantize / (GEMM + read + write)": f"{done.seconds / limits.total:.2f}",
    }


def estimate_row(done: Measurement, limits: Limits, config: Config) -> dict[str, str]:
    """All but GEMM is taken to grow with the bytes. No cache holds R1, so it is read twice."""
    products = operations(R1, DEFAULT_TOKENS) / limits.rate
    rest = (done.seconds - limits.products + limits.reading) * size_of(R1) / size_of(config)
    parts = {"GEMM": products, "The rest": rest, "Estimated time": products + rest}
    return {title: f"{seconds / 3600:.1f} h" for title, seconds in parts.items()}
