"""Granite in transformers 4 with a Linear module for each expert, which msModelSlim needs."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM  # type: ignore[import-not-found, unused-ignore]


def linear_of(weight: torch.Tensor) -> Any:
    linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = torch.nn.Parameter(weight.detach().clone(), requires_grad=False)
    return linear


def expert_of(gate_and_up: torch.Tensor, down: torch.Tensor) -> Any:
    names = "gate_proj", "up_proj", "down_proj"
    weights = *gate_and_up.chunk(2), down
    return torch.nn.ModuleDict(zip(names, map(linear_of, weights), strict=True))


def run_mixture(mixture: Any, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    x = states.flatten(0, 1)
    _, tokens, gates, sizes, logits = mixture.router(x)
    y = torch.zeros_like(x)
    for expert, own, gate in zip(
        mixture.experts, tokens.split(sizes), gates.split(sizes), strict=True
    ):
        if len(own):
            inner = mixture.activation(expert.gate_proj(x[own])) * expert.up_proj(x[own])
            y.index_add_(0, own, expert.down_proj(inner) * gate[:, None])
    return y.view_as(states), logits


def load_with_linear_experts(folder: Path) -> Any:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    for layer in model.model.layers:
        mixture = layer.block_sparse_moe
        stacks = mixture.input_linear.weight, mixture.output_linear.weight
        mixture.experts = torch.nn.ModuleList(map(expert_of, *stacks))
        del mixture.input_linear, mixture.output_linear
        mixture.forward = partial(run_mixture, mixture)
    return model
