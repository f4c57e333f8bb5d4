import pytest
import torch

pytest.register_assert_rewrite("checkpoints", "formulas", "loading", "texts")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
