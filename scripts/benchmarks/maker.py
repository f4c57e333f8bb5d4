"""Quantizes one model by each recipe of the accuracy table."""

import json
import shutil
import sys
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors.torch import load_file

from benchmarks.folders import write_folder
from benchmarks.jobs import measure_modelslim, measure_peer, pinned_version, requant_command
from benchmarks.judge import digest
from benchmarks.measure import Measurement, measure
from benchmarks.models import load_tokenizer
from benchmarks.recipes import RECIPES, Ours, Peer
from benchmarks.samples import Sample, built_in_texts, write_samples

PEER_SAMPLES = 16


@dataclass(frozen=True)
class Output:
    """A quantized folder, and what it took to make."""

    folder: Path
    cost: Measurement
    spared: tuple[str, ...] = ()  # The projections that requant chose to keep float.


@dataclass
class Maker:
    """The peers' folders are kept; ours are made anew in `scratch`."""

    source: Path
    kept: Path
    scratch: Path
    sample_length: int
    sample_count: int | None = None

    def make(self, name: str) -> Output:
        recipe = RECIPES[name]
        return self.ours(name, recipe) if isinstance(recipe, Ours) else self.peers(name, recipe)

    def ours(self, name: str, recipe: Ours) -> Output:
        folder = self.scratch / name
        flags = ("--method", recipe.method, *recipe.flags, "--json")
        command = requant_command("quantize", self.source, folder, *flags)
        if recipe.method == "smooth":
            cost = self.calibration.followed_by(measure([*command, "--stats", self.stats]))
        elif recipe.method == "best":
            cost = measure([*command, *self.length_flag])
        else:
            cost = measure(command)
        groups = json.loads(cost.stdout)["raised"]
        return Output(folder, cost, tuple(sorted(chain(*map(projections_of, groups)))))

    @cached_property
    def calibration(self) -> Measurement:
        """Writes `stats`, once for all the rows of `smooth`."""
        return measure(requant_command("calibrate", self.source, self.stats, *self.length_flag))

    @property
    def stats(self) -> Path:
        return self.scratch / "stats"

    @property
    def length_flag(self) -> tuple[str, ...]:
        count = ("--samples", str(self.sample_count)) if self.sample_count else ()
        return "--seq-len", str(self.sample_length), *count

    def peers(self, name: str, recipe: Peer) -> Output:
        key = digest([self.peer_samples, pinned_version(recipe.package)])
        folder = self.kept / f"{name}-{key}"
        record = folder / "cost.json"  # Written last: a folder that has it is whole.
        if not record.exists():
            print(f"Making {folder}", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            self.kept.mkdir(exist_ok=True)
            record.write_text(json.dumps(asdict(self.run_peer(name, recipe, folder))))
        return Output(folder, Measurement(**json.loads(record.read_text())))

    def run_peer(self, name: str, recipe: Peer, folder: Path) -> Measurement:
        text = write_samples(self.scratch / "calibration.jsonl", self.peer_samples)
        if recipe.package == "llmcompressor":
            return measure_peer(name, self.source, folder, text)
        with TemporaryDirectory(dir=self.scratch) as scratch:
            source = write_untied_f32(Path(scratch, "source"), self.source)
            return measure_modelslim(name, source, folder, text)

    @cached_property
    def peer_samples(self) -> list[Sample]:
        tokenizer = load_tokenizer(self.source)
        texts = built_in_texts("calibration", tokenizer)
        texts = texts[:PEER_SAMPLES][: self.sample_count]
        return [tokenizer.encode(text)[: self.sample_length] for text in texts]


def projections_of(group: str) -> list[str]:
    parent, _, name = group.rpartition(".")
    parts = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
    return [f"{parent}.{part}" for part in parts.get(name, [name])]


def write_untied_f32(folder: Path, model: Path) -> Path:
    """msModelSlim computes in the stored dtype, and would rotate a tied head twice."""
    config = json.loads((model / "config.json").read_text())
    config |= {"torch_dtype": "float32", "tie_word_embeddings": False}
    (file,) = model.glob("*.safetensors")
    tensors = {name: tensor.float() for name, tensor in load_file(file).items()}
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"].clone())
    write_folder(folder, config, [tensors], 1)
    return folder
