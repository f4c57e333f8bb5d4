"""Records what transformers predicts for each family, for tests/suite/golden.c.

Usage, in the environment that `scripts/test --interop` makes:
    PYTHONPATH=scripts:tests/interop python tests/golden/record.py [NAME]...

A record holds no weights. Both sides draw them, and then the tokens, from one seed. It holds:
    config   config.json
    tensors  for each name, its shape and then the numbers that each # stands for
    losses   for each length of sample, the mean of -log(probability of the next token)
"""

import json
import re
import sys
from collections import defaultdict
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from checkpoints import read_config, read_tensors
from families import (
    MIXTURE_VARIANTS,
    MIXTURES,
    ROUTER_BIAS,
    VARIANTS,
    VOCABULARY,
    Variant,
    log_probabilities,
    write_model,
)
from release_folders import load_tensors, write_release
from releases import RELEASE_VARIANTS, Release

# Attention takes 128 queries at a time, and longrope changes its factors after 129 tokens.
LENGTHS = [2, 7, 40, 129, 150]
# A router's choice must be this clear, or another processor's rounding could change it.
LEAST_MARGIN = 2e-5

# Each has a variant, and the arguments of write_model().
CASES = {
    name: (each, {}) for name, each in (VARIANTS | MIXTURE_VARIANTS | RELEASE_VARIANTS).items()
}
CASES |= {
    "llama-dynamic-rope": (
        Variant("llama", {"rope_scaling": {"type": "dynamic", "factor": 4}}),
        {},
    ),
    "qwen2-yarn-transformers5": (VARIANTS["qwen2-yarn"], {"spelling": 5}),
    "glm-air-transformers5": (MIXTURES["glm-air"], {"spelling": 5, "fused": True}),
}


NORMS = "*norm*.weight"
# The model types whose NORMS multiply by 1 + weight. Their weights are drawn 1 lower.
OFFSET_NORMS = ("qwen3_5", "qwen3_next", "gemma3")
# As in tests/support/golden.c: a glob for names, the middle of their values, and the step.
DRAWS = [
    ("*.linear_attn.norm.weight", 1, 1 / 128),
    (NORMS, 1, 1 / 128),
    ("*scale", 1, 1 / 128),
    ("*.layer_scalar", 1, 1 / 128),
    ("*.A_log", -2, 1 / 32),
    ("*.sinks", 1, 1 / 32),
    (f"*{ROUTER_BIAS}", 0, 1 / 1024),
    ("*", 0, 1 / 256),
]
HASHED_EXPERTS = 8


class SplitMix64:
    """random_below() of tests/support/numbers.c."""

    def __init__(self, seed):
        self.seed, self.drawn = np.uint64(seed), 0

    def below(self, limit, size):
        steps = np.arange(self.drawn + 1, self.drawn + size + 1, dtype=np.uint64)
        self.drawn += size
        bits = self.seed + steps * np.uint64(0x9E3779B97F4A7C15)
        bits = (bits ^ bits >> 30) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ bits >> 27) * np.uint64(0x94D049BB133111EB)
        return torch.from_numpy(((bits ^ bits >> 31) % limit).astype(np.int64))


def draw_tensor(generator, name, shape, offset):
    """All values are exact in BF16. A table of experts has some twice in a row."""
    if name.endswith(".tid2eid"):
        return generator.below(HASHED_EXPERTS, torch.Size(shape).numel()).reshape(shape)
    steps = generator.below(129, torch.Size(shape).numel()).reshape(shape) - 64
    glob, middle, step = next(draw for draw in DRAWS if fnmatchcase(name, draw[0]))
    return middle + steps * step - (offset if glob == NORMS else 0)


def listing_of(tensors):
    """Tensors whose shape depends on their numbers are listed one by one."""
    patterns = {name: re.sub(r"\.\d+\.", ".#.", name) for name in tensors}
    shapes, numbers = defaultdict(set), defaultdict(list)
    for name, pattern in patterns.items():
        shapes[pattern].add(tensors[name].shape)
        numbers[pattern].append([int(each) for each in re.findall(r"\.(\d+)\.", name)])
    listing = {}
    for name, pattern in patterns.items():
        shape = list(tensors[name].shape)
        if len(shapes[pattern]) > 1:
            listing[name] = [shape]
        else:
            axes = zip(*numbers[pattern], strict=True)
            listing[pattern] = [shape, *(sorted(set(axis)) for axis in axes)]
    return dict(sorted(listing.items()))


def draw_tensors(generator, config, listing):
    tensors, offset = {}, config["model_type"].startswith(OFFSET_NORMS)
    for pattern, (shape, *axes) in listing.items():
        for numbers in product(*axes):
            name = pattern.replace("#", "{}").format(*numbers)
            tensors[name] = draw_tensor(generator, name, shape, int(offset))
    return tensors


class Margins(TorchFunctionMode):
    """Watches top-k for the least relative gap between the last score taken and the next."""

    least = 1.0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.topk, torch.Tensor.topk):
            scores, k = args[0].sort(descending=True).values, result[0].shape[-1]
            if k < scores.shape[-1]:
                gaps = (scores[..., k - 1] - scores[..., k]) / scores[..., 0].abs()
                self.least = min(self.least, gaps.min().item())
        return result


def run_transformers(config, listing, seed):
    """The losses, and the routers' least margin."""
    generator = SplitMix64(seed)
    model, losses = load_tensors(config, draw_tensors(generator, config, listing)), {}
    with Margins() as margins:
        for length in LENGTHS:
            sample = generator.below(VOCABULARY, length)
            (rows,) = log_probabilities(model, [sample[None]])
            losses[length] = round(-rows[:-1].gather(1, sample[1:, None]).mean().item(), 7)
    return losses, margins.least


def record_of(scratch, variant, options):
    write = write_release if isinstance(variant, Release) else write_model
    template = write(scratch, variant, **options)
    config, listing = read_config(template), listing_of(read_tensors(template))
    for seed in range(20):
        losses, margin = run_transformers(config, listing, seed)
        if margin > LEAST_MARGIN:
            return {"seed": seed, "losses": losses, "config": config, "tensors": listing}
    raise SystemExit(f"Every seed gives a router of {variant} a near tie.")


def as_text(record):
    """JSON with a line for each member, and for each tensor."""

    def lines(members, indent):
        return ",\n".join(f'{indent}"{key}": {json.dumps(value)}' for key, value in members.items())

    head = {key: value for key, value in record.items() if key != "tensors"}
    return f'{{\n{lines(head, " ")},\n "tensors": {{\n{lines(record["tensors"], "  ")}\n }}\n}}\n'


def main():
    for name in sys.argv[1:] or CASES:
        with TemporaryDirectory() as scratch:
            record = record_of(Path(scratch), *CASES[name])
        Path(__file__).with_name(f"{name}.json").write_text(as_text(record))


if __name__ == "__main__":
    main()
