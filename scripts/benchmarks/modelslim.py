"""msModelSlim's recipes: `python -m benchmarks.modelslim JOB SRC DST TEXT` prints seconds.

It runs in msModelSlim's own environment, and times itself to leave out the imports. SRC must have
an untied head, and is quantized in the dtype that it is stored in.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
import yaml  # type: ignore[import-untyped, unused-ignore]
from msmodelslim.cli.__main__ import main as command_line  # type: ignore[import-not-found]
from msmodelslim.model.qwen3_moe.model_adapter import (  # type: ignore[import-not-found]
    Qwen3MoeModelAdapter,
)
from msmodelslim.model.qwq.model_adapter import QwqModelAdapter  # type: ignore[import-not-found]

from benchmarks.granite_modules import load_with_linear_experts
from benchmarks.jobs import THREADS
from benchmarks.samples import read_samples


def shipped_recipe(folder: str, name: str) -> Any:
    recipe = files("msmodelslim") / "lab_practice" / folder / name
    return yaml.safe_load(recipe.read_text(encoding="utf-8"))


def static_steps() -> Any:
    """QwQ's: rotation, smoothing, asymmetric static ranges, and down_proj in float."""
    return shipped_recipe("qwq", "qwq-32b-w8a8.yaml")["spec"]


def dynamic_steps() -> Any:
    steps = static_steps()
    rounding = steps["process"][-1]
    rounding["qconfig"]["act"] |= {"scope": "per_token", "symmetric": True}
    rounding["exclude"].remove("*.down_proj")
    return steps


def w4a8_steps() -> Any:
    """Qwen3-30B's smoothing and scale search, with the experts of every layer in 4 bits."""
    recipe = shipped_recipe("qwen3_moe", "qwen3-30b-w4a8-v1.yaml")
    recipe["spec"]["process"][-1]["configs"] = [
        {"type": "linear_quant", "qconfig": recipe[f"default_{kind}_dynamic"], "include": [names]}
        for kind, names in [("w8a8", "*self_attn*"), ("w4a8", "*.experts.*")]
    ]
    return recipe["spec"]


def quantize(steps: Any, adapter: Any, name: str, source: Path, output: Path, text: Path) -> None:
    """The adapter of the model `name` is given token ids, in place of a tokenizer and text."""
    samples = [torch.tensor([sample]) for sample in read_samples(text)]
    batches = [[ids, torch.ones_like(ids)] for ids in samples]
    with (
        TemporaryDirectory() as scratch,
        patch.object(adapter, "_load_tokenizer"),
        patch.object(adapter, "handle_dataset", return_value=batches),
    ):
        recipe = Path(scratch, "recipe.yaml")
        recipe.write_text(json.dumps({"apiversion": "modelslim_v1", "spec": steps}))
        sys.argv = ["msmodelslim", "quant", "--device", "cpu", "--model_type", name]
        sys.argv += ["--model_path", str(source), "--save_path", str(output)]
        sys.argv += ["--config_path", str(recipe)]
        command_line()


def quantize_llama(steps: Any, *paths: Path) -> None:
    quantize(steps, QwqModelAdapter, "QwQ-32B", *paths)


def quantize_granite(source: Path, *paths: Path) -> None:
    """There is no adapter for it. Qwen3's names only attention, if it counts no experts."""
    model = load_with_linear_experts(source)
    model.config.num_experts = 0
    with (
        patch.object(Qwen3MoeModelAdapter, "_load_config", return_value=model.config),
        patch.object(Qwen3MoeModelAdapter, "_load_model", return_value=model),
    ):
        quantize(w4a8_steps(), Qwen3MoeModelAdapter, "Qwen3-30B", source, *paths)


JOBS: dict[str, Callable[..., None]] = {
    "modelslim": partial(quantize_llama, dynamic_steps()),
    "modelslim-static": partial(quantize_llama, static_steps()),
    "modelslim-w4a8": quantize_granite,
}


def main() -> None:
    job, *paths = sys.argv[1:]
    torch.set_num_threads(THREADS)
    start = time.perf_counter()
    JOBS[job](*map(Path, paths))
    os.sync()
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main()
