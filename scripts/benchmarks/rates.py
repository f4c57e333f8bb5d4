"""The rates of OpenBLAS's and PyTorch's matrix products, in FLOP per second."""

import sys
import timeit
from collections.abc import Callable
from typing import NamedTuple

import torch

from benchmarks.jobs import THREADS
from benchmarks.measure import Measurement
from benchmarks.program import output_of
from benchmarks.sgemm import REPEATS

# One square projection, and as many tokens as it takes to reach full speed.
TOKENS, WIDTH = 2048, 5120


class Rates(NamedTuple):
    f32: float  # OpenBLAS's.
    bf16: float  # PyTorch's.


def measure_rates() -> Rates:
    torch.set_num_threads(THREADS)
    tokens, weights = (torch.randn(rows, WIDTH).bfloat16() for rows in (TOKENS, WIDTH))
    seconds = min(timeit.repeat(lambda: tokens @ weights.T, repeat=REPEATS, number=1))
    shape = map(str, (TOKENS, WIDTH, WIDTH))
    f32 = float(output_of([sys.executable, "-m", "benchmarks.sgemm", *shape]))
    return Rates(f32, 2 * TOKENS * WIDTH * WIDTH / seconds)


def beside_rates(job: Callable[[], Measurement]) -> tuple[Measurement, Rates]:
    """Each rate is the better of a reading before the job and one after it."""
    before = measure_rates()
    done = job()
    return done, Rates(*map(max, before, measure_rates()))
