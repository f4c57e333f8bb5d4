"""The peers' way to do each job: `python -m benchmarks.peer JOB SRC DST` prints the seconds.

It is a process of its own so that its memory can be measured, and times itself to leave out
the imports.
"""

import os
import sys
import time
from pathlib import Path

import torch
from compressed_tensors.entrypoints.convert import FP8BlockDequantizer, convert_checkpoint
from llmcompressor import model_free_ptq

from benchmarks.jobs import THREADS

# What requant leaves in float, so that both do the same work.
FLOAT_MODULES = ["lm_head", "re:.*embed_tokens$", r"re:.*\.mlp\.gate$", r"re:.*\.kv_b_proj$"]


def fp8_to_bf16(source: Path, output: Path) -> None:
    convert_checkpoint(source, output, FP8BlockDequantizer.from_pretrained(source), device="cpu")


def fp8_to_w8a8(source: Path, output: Path) -> None:
    decoder = FP8BlockDequantizer.from_pretrained(source)
    model_free_ptq(source, output, "W8A8", ignore=FLOAT_MODULES, device="cpu", converter=decoder)


def bf16_to_w8a8(source: Path, output: Path) -> None:
    model_free_ptq(source, output, "W8A8", ignore=FLOAT_MODULES, device="cpu")


RECIPES = {"fp8-bf16": fp8_to_bf16, "fp8-w8a8": fp8_to_w8a8, "bf16-w8a8": bf16_to_w8a8}


def main() -> None:
    job, source, output = sys.argv[1:]
    torch.set_num_threads(THREADS)
    start = time.perf_counter()
    RECIPES[job](Path(source), Path(output))
    os.sync()
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main()
