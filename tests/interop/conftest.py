import ctypes
import gc

import pytest
import torch
from transformers.utils.import_utils import _LazyModule

pytest.register_assert_rewrite("checkpoints", "formulas", "loading", "texts")


M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # From glibc's malloc.h.


def pytest_configure():
    """Savings of time, which change no result."""
    # Freed memory is kept. Otherwise every page of each large tensor faults anew.
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)
    # The same names as transformers lists in quadratic time, whenever it loads separate experts.
    _LazyModule.__dir__ = lambda module: {*module.__dict__, *module.__all__}


def pytest_collection_finish():
    gc.freeze()  # llm-compressor often collects garbage, which would visit all that was imported.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
