"""`python -m benchmarks.sgemm ROWS COLUMNS DEPTH` prints the system OpenBLAS's FLOP per second.

It is a process of its own because torch brings other builds of BLAS and OpenMP.
"""

import ctypes
import ctypes.util
import random
import sys
import timeit
from array import array

from benchmarks.jobs import THREADS

ROW_MAJOR, PLAIN, TRANSPOSED = 101, 111, 112
REPEATS = 4


def matrix(rows: int, columns: int) -> "ctypes.Array[ctypes.c_float]":
    values = array("f", (random.gauss(0, 1) for _ in range(columns))) * rows
    return (ctypes.c_float * len(values)).from_buffer(values)


def best_rate(rows: int, columns: int, depth: int) -> float:
    """Of tokens times transposed weights, as in a linear layer."""
    blas = ctypes.CDLL(ctypes.util.find_library("openblas") or "libopenblas.so.0")
    blas.openblas_set_num_threads(THREADS)
    tokens, weights, output = matrix(rows, depth), matrix(columns, depth), matrix(rows, columns)
    shape = (ROW_MAJOR, PLAIN, TRANSPOSED, rows, columns, depth)
    one, zero = ctypes.c_float(1), ctypes.c_float(0)

    def multiply() -> None:
        blas.cblas_sgemm(*shape, one, tokens, depth, weights, depth, zero, output, columns)

    return 2 * rows * columns * depth / min(timeit.repeat(multiply, repeat=REPEATS, number=1))


if __name__ == "__main__":
    print(best_rate(*map(int, sys.argv[1:])))
