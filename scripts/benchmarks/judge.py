"""How far a folder's predictions are from its source's, by transformers in F32."""

import gc
import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from statistics import mean
from typing import Any, TypedDict

import torch
from safetensors.torch import load_file, save_file

from benchmarks.ascend import as_compressed_tensors, is_ascend
from benchmarks.folders import Tensors
from benchmarks.models import load_model, logits_of
from benchmarks.samples import Sample
from benchmarks.separate_experts import has_separate_experts, load_with_separate_experts
from benchmarks.word_pairs import PairList, marks

# Raise it with any change to how a folder is run or scored, or kept verdicts outlive the change.
JUDGE_VERSION = 2


class WindowScore(TypedDict):
    """Means over the tokens of one window."""

    kl: float
    loss: float
    top1: float


class Verdict(TypedDict):
    windows: list[WindowScore]
    projections: dict[str, int]  # How many are "dynamic", "static", "4-bit" and "float".
    marks: list[bool]  # For each answer of the task.


@dataclass
class Judge:
    """Remembers verdicts in `cache` by content, so that no folder is run twice."""

    source: Path
    windows: list[Sample]
    cache: Path
    task: list[PairList] = field(default_factory=list)

    def verdict_on(self, folder: Path, spared: tuple[str, ...] = ()) -> Verdict:
        """The inputs of the `spared` projections are not rounded."""
        file = self.cache_file(folder, f"-{digest([spared, self.task])}.json")
        if not file.exists():
            file.write_text(json.dumps(self.examine(folder, spared)))
        verdict: Verdict = json.loads(file.read_text())
        return verdict

    def cache_file(self, folder: Path, suffix: str) -> Path:
        versions = [version("transformers"), version("compressed-tensors"), JUDGE_VERSION]
        content = self.source_digest if folder == self.source else folder_digest(folder)
        self.cache.mkdir(parents=True, exist_ok=True)
        return self.cache / (digest([self.source_digest, content, self.windows, versions]) + suffix)

    def examine(self, folder: Path, spared: tuple[str, ...]) -> Verdict:
        gc.collect()  # A quantized model has cycles, so the last one may still fill the memory.
        model = load_any(folder)
        for module in map(model.get_submodule, spared):
            unrounded = {"input_activations": None}
            module.quantization_scheme = module.quantization_scheme.model_copy(update=unrounded)
        results = [mark for pairs in self.task for mark in marks(pairs, favourites(model, pairs))]
        ending = self.source_ending if folder == self.source else ending_of(model, self.windows)
        expected, actual = predictions_of(**self.source_ending), predictions_of(**ending)
        return {
            "windows": list(map(score_window, self.windows, expected, actual)),
            "projections": count_projections(model),
            "marks": results,
        }

    @cached_property
    def source_ending(self) -> Tensors:
        file = self.cache_file(self.source, ".safetensors")
        if not file.exists():
            partial = file.with_suffix(".partial")
            save_file(ending_of(load_model(self.source), self.windows), partial)
            partial.replace(file)
        ending: Tensors = load_file(file)
        return ending

    @cached_property
    def source_digest(self) -> str:
        return folder_digest(self.source)


def load_any(folder: Path) -> Any:
    if is_ascend(folder):
        with as_compressed_tensors(folder) as renamed:
            return load_any(renamed)
    if has_separate_experts(folder):
        return load_with_separate_experts(folder)
    return load_model(folder)


def favourites(model: Any, pairs: PairList) -> list[int]:
    return list(logits_of(model, torch.tensor([pairs["ids"]]))[0].argmax(-1).tolist())


def ending_of(model: Any, windows: list[Sample]) -> Tensors:
    """The last hidden states and the head, which are far smaller than the logits. The states
    include any scale that the model gives its logits."""
    assert activation_kind(model.lm_head) == "float"
    head, model.lm_head = model.lm_head, torch.nn.Identity()
    states = [logits_of(model, torch.tensor([ids])) for ids in windows]
    return {"states": torch.cat(states), "head": head.weight.detach()}


def predictions_of(states: torch.Tensor, head: torch.Tensor) -> Iterator[torch.Tensor]:
    return (torch.nn.functional.linear(window, head).log_softmax(-1) for window in states)


def score_window(window: Sample, expected: torch.Tensor, actual: torch.Tensor) -> WindowScore:
    """Takes log-probabilities, a row for each token."""
    return {
        "kl": float((expected.exp() * (expected - actual)).sum(-1).mean()),
        "loss": float(torch.nn.functional.nll_loss(actual[:-1], torch.tensor(window[1:]))),
        "top1": float(actual.argmax(-1).eq(expected.argmax(-1)).float().mean()),
    }


def mean_kl(scores: list[WindowScore]) -> float:
    return mean(score["kl"] for score in scores)


def perplexity(scores: list[WindowScore]) -> float:
    return math.exp(mean(score["loss"] for score in scores))


def top1(scores: list[WindowScore]) -> float:
    return mean(score["top1"] for score in scores)


def count_projections(model: Any) -> dict[str, int]:
    modules = [module for name, module in model.named_modules() if name.endswith("_proj")]
    return dict(Counter(map(activation_kind, modules)))


def projections_in(source: Path) -> int:
    """By the config: four for each layer's attention, and three for each MLP or expert."""
    config = json.loads((source / "config.json").read_text())
    return int(config["num_hidden_layers"] * (4 + 3 * config.get("num_local_experts", 1)))


def activation_kind(module: Any) -> str:
    scheme = getattr(module, "quantization_scheme", None)
    if scheme is None:
        return "float"
    if scheme.weights.num_bits == 4:
        return "4-bit"
    if scheme.input_activations is None:
        return "weights only"
    return "dynamic" if scheme.input_activations.dynamic else "static"


def folder_digest(folder: Path) -> str:
    files = [folder / "config.json", *sorted(folder.glob("*.safetensors"))]
    return digest([hashlib.sha256(file.read_bytes()).hexdigest() for file in files])


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
