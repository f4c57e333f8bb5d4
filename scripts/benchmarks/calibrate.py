"""Times calibration against matrix libraries and llm-compressor, and measures its memory."""

import argparse
import json
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import safe_open

from benchmarks.jobs import THREADS, measure_peer, peer_cells, requant_command
from benchmarks.markdown import print_table
from benchmarks.measure import Measurement, measure, read_all
from benchmarks.models import download
from benchmarks.rates import Rates, beside_rates
from benchmarks.samples import write_samples
from benchmarks.shapes import Config, entries_of
from benchmarks.sources import generated, slice_of, write_repeated

PARTS = ["speed", "granite", "memory", "best"]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@dataclass(frozen=True)
class Case:
    layers: int
    samples: int
    length: int = 512

    @property
    def tokens(self) -> int:
        return self.samples * self.length


SPEED_CASE = Case(2, 4)
DEFAULT_CASE = Case(1, 32)
MEMORY_CASES = [Case(2, 1, 256), Case(8, 1, 256)]
FULL_MEMORY_CASES = [Case(2, 32), Case(8, 32)]
BEST_CASE = Case(1, 4)
BEST = ("--method", "best")


@dataclass(frozen=True)
class Inputs:
    """The files of one case."""

    case: Case
    config: Config
    source: Path
    text: Path

    def run_requant(self, verb: str, *flags: str) -> Measurement:
        with self.new_output() as output:
            done = measure(requant_command(verb, self.source, output, "--calib", self.text, *flags))
        result = json.loads(done.stdout)
        assert result.get("calibration", result)["tokens"] == self.case.tokens, result
        return done

    def run_peer(self, job: str) -> Measurement:
        with self.new_output() as output:
            return measure_peer(job, self.source, output, self.text)

    @contextmanager
    def new_output(self) -> Iterator[Path]:
        read_all(self.source)
        with TemporaryDirectory(dir=self.text.parent) as folder:
            yield Path(folder, "output")


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    add("--full", action="store_true", help="measure memory on 32 x 512 tokens at 2 and 8 layers")
    add(
        "--best-depths",
        nargs="+",
        type=int,
        default=[],
        metavar="LAYERS",
        help="also measure the memory of `--method best` at these depths; minutes a layer",
    )
    add("--no-peer", action="store_true", help="leave out the peer, which needs 10 GB or more")
    add("--keep", action="store_true", help="keep the generated sources, 11 GB, for the next run")


def run(options: argparse.Namespace) -> None:
    shape = "a tiny" if options.tiny else "QwQ-32B's"
    print(f"Random layers of {shape} shape and a small vocabulary, cached. {THREADS} threads.")
    if "speed" in options.parts:
        print(f"\n{SPEED_CASE.layers} layers, {SPEED_CASE.tokens:,} tokens.\n")
        with inputs_of(SPEED_CASE, options) as inputs:
            print_table([calibrate_row(inputs)])
            print()
            print_table([quantize_row(inputs, "smoothquant", options)])
        print(f"\nOne layer and the default samples, {DEFAULT_CASE.tokens:,} tokens.\n")
        with inputs_of(DEFAULT_CASE, options) as inputs:
            print_table([calibrate_row(inputs)])
    if "granite" in options.parts and not options.tiny:
        print(f"\n{GRANITE}, on the built-in text.\n")
        print_table([granite_row(options)])
    if "memory" in options.parts:
        print("\n`requant quantize`, calibration included, by depth.\n")
        cases = FULL_MEMORY_CASES if options.full else MEMORY_CASES
        print_table([memory_row(case, options) for case in cases])
    if "best" in options.parts:
        print(
            f"\n`--method best` and llm-compressor's GPTQ: 1 layer, {BEST_CASE.tokens:,} tokens.\n"
        )
        with inputs_of(BEST_CASE, options) as inputs:
            print_table([quantize_row(inputs, "gptq", options, *BEST)])
    if options.best_depths:
        print("\n`--method best` by depth.\n")
        cases = [Case(layers, 1, 256) for layers in options.best_depths]
        print_table(memory_row(case, options, *BEST) for case in cases)


@contextmanager
def inputs_of(case: Case, options: argparse.Namespace) -> Iterator[Inputs]:
    config = slice_of("qwq", options.tiny) | {"num_hidden_layers": case.layers}
    generator, vocabulary = random.Random(0), range(config["vocab_size"])
    samples = (generator.choices(vocabulary, k=case.length) for _ in range(case.samples))
    with (
        generated(f"qwq-{case.layers}", config, write_repeated, options) as source,
        TemporaryDirectory(dir=options.work) as scratch,
    ):
        yield Inputs(case, config, source, write_samples(Path(scratch, "text.jsonl"), samples))


def calibrate_row(inputs: Inputs) -> dict[str, str]:
    done, rates = beside_rates(lambda: inputs.run_requant("calibrate"))
    return speed_cells(done, rates, 2 * projection_parameters(inputs.config) * inputs.case.tokens)


def granite_row(options: argparse.Namespace) -> dict[str, str]:
    source = download(GRANITE)
    config = json.loads((source / "config.json").read_text())
    share = config["num_experts_per_tok"] / config["num_local_experts"]
    active = 0.0
    with safe_open(source / "model.safetensors", "pt") as file:
        for name in filter(lambda name: ".layers." in name, file.keys()):
            shape = file.get_slice(name).get_shape()
            active += math.prod(shape) * (share if len(shape) == 3 else 1)
    read_all(source)
    with TemporaryDirectory(dir=options.work) as scratch:
        command = requant_command("calibrate", source, Path(scratch, "statistics"))
        done, rates = beside_rates(lambda: measure(command))
    return speed_cells(done, rates, 2 * active * json.loads(done.stdout)["tokens"])


def speed_cells(done: Measurement, rates: Rates, operations: float) -> dict[str, str]:
    forward = operations / max(rates)
    return {
        "OpenBLAS F32, PyTorch BF16": f"{rates.f32 / 1e9:.0f}, {rates.bf16 / 1e9:.0f} GFLOP/s",
        "Forward pass": f"{operations / 1e12:.2f} TFLOP, {forward:.1f} s",
        "`requant calibrate`": f"{done.seconds:.1f} s, {json.loads(done.stdout)['precision']}",
        "Peak RSS": f"{done.peak_mib:.0f} MiB",
        "calibrate / forward pass": f"{done.seconds / forward:.2f}",
    }


def projection_parameters(config: Config) -> int:
    weights = [entry for entry in entries_of(config) if entry.name.endswith("_proj.weight")]
    return sum(math.prod(entry.shape) for entry in weights)


def quantize_row(
    inputs: Inputs, peer_job: str, options: argparse.Namespace, *flags: str
) -> dict[str, str]:
    ours = inputs.run_requant("quantize", *flags)
    row = {"`requant quantize`": f"{ours.seconds:.1f} s", "Peak RSS": f"{ours.peak_mib:.0f} MiB"}
    return row if options.no_peer else row | peer_cells(inputs.run_peer(peer_job), ours.seconds)


def memory_row(case: Case, options: argparse.Namespace, *flags: str) -> dict[str, str]:
    with inputs_of(case, options) as inputs:
        done = inputs.run_requant("quantize", *flags)
    return {
        "Layers": str(case.layers),
        "Samples": f"{case.samples} x {case.length}",
        "Time": f"{done.seconds:.1f} s",
        "Peak RSS": f"{done.peak_mib:.0f} MiB",
    }
