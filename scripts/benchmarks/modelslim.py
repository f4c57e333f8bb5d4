"""msModelSlim's recipe for QwQ: `python -m benchmarks.modelslim JOB SRC DST TEXT` prints seconds.

It runs in msModelSlim's own environment, and times itself to leave out the imports. SRC must have
an untied head, and is quantized in the dtype that it is stored in.
"""

import json
import os
import sys
import time
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
import yaml  # type: ignore[import-untyped, unused-ignore]
from msmodelslim.cli.__main__ import main as command_line  # type: ignore[import-not-found]
from msmodelslim.model.qwq.model_adapter import QwqModelAdapter  # type: ignore[import-not-found]

from benchmarks.jobs import THREADS
from benchmarks.samples import read_samples


def static_steps() -> Any:
    """As shipped: rotation, smoothing, asymmetric static ranges, and down_proj in float."""
    recipe = files("msmodelslim") / "lab_practice" / "qwq" / "qwq-32b-w8a8.yaml"
    return yaml.safe_load(recipe.read_text(encoding="utf-8"))["spec"]


def dynamic_steps() -> Any:
    steps = static_steps()
    rounding = steps["process"][-1]
    rounding["qconfig"]["act"] |= {"scope": "per_token", "symmetric": True}
    rounding["exclude"].remove("*.down_proj")
    return steps


def quantize(steps: Any, source: Path, output: Path, text: Path) -> None:
    """QwQ's adapter fits Llama too, but for its tokenizer; it is given token ids instead."""
    samples = [torch.tensor([sample]) for sample in read_samples(text)]
    batches = [[ids, torch.ones_like(ids)] for ids in samples]
    with (
        TemporaryDirectory() as scratch,
        patch.object(QwqModelAdapter, "_load_tokenizer"),
        patch.object(QwqModelAdapter, "handle_dataset", return_value=batches),
    ):
        recipe = Path(scratch, "recipe.yaml")
        recipe.write_text(json.dumps({"apiversion": "modelslim_v1", "spec": steps}))
        sys.argv = ["msmodelslim", "quant", "--device", "cpu", "--model_type", "QwQ-32B"]
        sys.argv += ["--model_path", str(source), "--save_path", str(output)]
        sys.argv += ["--config_path", str(recipe)]
        command_line()


STEPS = {"modelslim": dynamic_steps, "modelslim-static": static_steps}


def main() -> None:
    job, *paths = sys.argv[1:]
    torch.set_num_threads(THREADS)
    start = time.perf_counter()
    quantize(STEPS[job](), *map(Path, paths))
    os.sync()
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main()
