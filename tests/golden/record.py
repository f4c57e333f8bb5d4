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
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from checkpoints import read_config, read_tensors, write_source
from families import (
    MIXTURE_VARIANTS,
    MIXTURES,
    ROUTER_BIAS,
    VARIANTS,
    VOCABULARY,
    Variant,
    known_to_transformers,
    log_probabilities,
    write_model,
)
from loading import load_model

# Attention takes 128 queries at a time, and longrope changes its factors after 129 tokens.
LENGTHS = [2, 7, 40, 129, 150]
# A router's choice must be this clear, or another processor's rounding could change it.
LEAST_MARGIN = 2e-5

# Each has a variant, and the arguments of write_model().
CASES = {name: (variant, {}) for name, variant in (VARIANTS | MIXTURE_VARIANTS).items()} | {
    "llama-dynamic-rope": (
        Variant("llama", {"rope_scaling": {"type": "dynamic", "factor": 4}}),
        {},
    ),
    "qwen2-yarn-transformers5": (VARIANTS["qwen2-yarn"], {"spelling": 5}),
    "glm-air-transformers5": (MIXTURES["glm-air"], {"spelling": 5, "fused": True}),
}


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


def draw_tensor(generator, name, shape):
    """As golden.c does. All values are exact in BF16."""
    steps = generator.below(129, torch.Size(shape).numel()).reshape(shape) - 64
    if name.endswith("norm.weight"):
        return 1 + steps / 128
    return steps / (1024 if name.endswith(ROUTER_BIAS) else 256)


def listing_of(tensors):
    numbers, shapes = defaultdict(list), {}
    for name, tensor in tensors.items():
        pattern = re.sub(r"\.\d+\.", ".#.", name)
        numbers[pattern].append([int(each) for each in re.findall(r"\.(\d+)\.", name)])
        shapes[pattern] = list(tensor.shape)
    return {
        pattern: [shapes[pattern], *(sorted(set(axis)) for axis in zip(*found, strict=True))]
        for pattern, found in sorted(numbers.items())
    }


def draw_tensors(generator, listing):
    tensors = {}
    for pattern, (shape, *axes) in listing.items():
        for numbers in product(*axes):
            name = pattern.replace("#", "{}").format(*numbers)
            tensors[name] = draw_tensor(generator, name, shape)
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


def run_transformers(folder, config, listing, seed):
    """The losses, and the routers' least margin."""
    generator = SplitMix64(seed)
    write_source(folder, known_to_transformers(config), draw_tensors(generator, listing))
    model, losses = load_model(folder), {}
    with Margins() as margins:
        for length in LENGTHS:
            sample = generator.below(VOCABULARY, length)
            (rows,) = log_probabilities(model, [sample[None]])
            losses[length] = round(-rows[:-1].gather(1, sample[1:, None]).mean().item(), 7)
    return losses, margins.least


def record_of(scratch, variant, options):
    template = write_model(scratch / "template", variant, **options)
    config, listing = read_config(template), listing_of(read_tensors(template))
    for seed in range(20):
        losses, margin = run_transformers(scratch / str(seed), config, listing, seed)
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
