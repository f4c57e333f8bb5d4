"""Measures how often an MTP layer still drafts the source's token after `--method best`.

No published model with such a layer is small enough, so SmolLM2-135M is given one: a copy of its
last layer, behind a projection that is fitted by least squares.
"""

import argparse
import json
import shutil
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from benchmarks.folders import Tensors
from benchmarks.jobs import requant_command
from benchmarks.markdown import print_table
from benchmarks.models import download, load_model, load_tokenizer
from benchmarks.program import output_of
from benchmarks.samples import built_in_texts, spread_windows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Of the logarithms of the layer's own norm weights, against the model's or against ones.
SPREAD = 0.25
# Whether the server gives the layer the final norm's output, or its input.
ENGINES = {"vllm": True, "mindie": False}


@dataclass
class Joiner:
    """What an MTP layer has before its decoder layer. The norms are their factors."""

    embedding_norm: torch.Tensor
    hidden_norm: torch.Tensor
    weight: torch.Tensor

    def inputs(self, model: Any, tokens: torch.Tensor, is_normed: bool) -> torch.Tensor:
        """A row for each token but the last. vLLM hides the embedding of the first."""
        text = model.get_decoder()
        states = []
        hook = text.norm.register_forward_hook(lambda _, x, out: states.extend([x[0], out]))
        text(tokens[:, :-1], use_cache=False)
        hook.remove()
        embeddings = text.embed_tokens(tokens[:, 1:])
        if is_normed:
            embeddings[:, 0] = 0
        pairs = (embeddings, self.embedding_norm), (states[is_normed], self.hidden_norm)
        epsilon = text.config.rms_norm_eps
        return torch.cat([torch.rms_norm(x, w.shape, w.float(), epsilon) for x, w in pairs], -1)

    def states(self, model: Any, tokens: torch.Tensor, is_normed: bool) -> torch.Tensor:
        return self.inputs(model, tokens, is_normed) @ self.weight.float().T


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))


def run(options: argparse.Namespace) -> None:
    torch.set_grad_enabled(False)
    folder = download(MODEL)
    model, tokenizer = load_model(folder), load_tokenizer(folder)
    count, length = (2, 32) if options.tiny else (16, 256)

    def windows(name: str, count: int) -> torch.Tensor:
        ids = tokenizer.encode("\n\n".join(built_in_texts(name, tokenizer)), verbose=False)
        return torch.tensor(spread_windows(ids, count, length))

    fitting, unseen = windows("calibration", count), windows("evaluation", count // 2)
    print(
        f"{MODEL} with a fitted MTP layer, on {unseen.numel()} tokens. Weights are rounded and"
        " activations are not. A draft is accepted if it is the model's own next choice.\n"
    )
    rows = []
    for engine in options.engines:
        with TemporaryDirectory(dir=options.work) as scratch:
            source = Path(scratch) / "source"
            write_source(source, folder, fit_layer(model, fitting, ENGINES[engine]))
            rows += compare(source, engine, model, unseen)
    print_table(rows)


def fit_layer(model: Any, tokens: torch.Tensor, is_normed: bool) -> Tensors:
    """The projection predicts what the model's last layer gets for the next token."""
    torch.manual_seed(0)
    text = model.get_decoder()
    embedding_norm, hidden_norm, factors = torch.randn(3, text.config.hidden_size).mul(SPREAD).exp()
    inputs = Joiner(embedding_norm, hidden_norm, torch.empty(0)).inputs(model, tokens, is_normed)
    targets = text(tokens, output_hidden_states=True, use_cache=False).hidden_states[-2][:, 1:]
    x, y = inputs.flatten(0, 1).double(), targets.flatten(0, 1).double()
    ridge = 0.05 * x.square().sum(0).diag()
    tensors = text.layers[-1].state_dict() | {
        "enorm.weight": embedding_norm,
        "hnorm.weight": hidden_norm,
        "eh_proj.weight": torch.linalg.solve(x.T @ x + ridge, x.T @ y).T,
        "shared_head.norm.weight": text.norm.weight * factors,
    }
    prefix = f"model.layers.{len(text.layers)}."
    return {prefix + name: tensor.bfloat16().contiguous() for name, tensor in tensors.items()}


def write_source(source: Path, folder: Path, layer: Tensors) -> None:
    shutil.copytree(folder, source, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(load_file(folder / "model.safetensors") | layer, source / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))


def compare(source: Path, engine: str, model: Any, tokens: torch.Tensor) -> list[dict[str, str]]:
    folders = {"source": source}
    for method in ("rtn", "best"):
        folders[method] = source.with_name(method)
        flags = ["--engine", engine, "--scheme", "w8a8", "--method", method, "--samples", "8"]
        output_of(requant_command("quantize", source, folders[method], *flags))
    found = {name: choices(each, model, tokens, ENGINES[engine]) for name, each in folders.items()}
    return [
        {
            "Server": engine,
            "Weights": name,
            "The source's draft, %": f"{drafts.eq(found['source'][0]).float().mean() * 100:.1f}",
            "Accepted, %": f"{drafts.eq(own).float().mean() * 100:.1f}",
        }
        for name, (drafts, own) in found.items()
    ]


def choices(
    folder: Path, template: Any, tokens: torch.Tensor, is_normed: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The layer's drafts, and what the model itself picks at those places."""
    tensors = read_weights(folder)
    model = deepcopy(template)
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
    model.load_state_dict({name: tensors[name] for name in model.state_dict()}, assign=True)
    own = model(tokens, use_cache=False).logits[:, 1:].argmax(-1)

    text = model.get_decoder()
    prefix = f"model.layers.{len(text.layers)}."
    joiner = Joiner(*(tensors[f"{prefix}{name}.weight"] for name in ("enorm", "hnorm", "eh_proj")))
    states = joiner.states(model, tokens, is_normed)
    text.layers = text.layers[:1]
    layer = text.layers[0]
    layer.load_state_dict({name: tensors[prefix + name] for name in layer.state_dict()})
    text.norm.weight.copy_(tensors[f"{prefix}shared_head.norm.weight"])
    return model(inputs_embeds=states, use_cache=False).logits.argmax(-1), own


def read_weights(folder: Path) -> Tensors:
    """As F32. Both formats keep the scales of INT8 weights under one name."""
    stored: Tensors = {}
    for file in folder.glob("*.safetensors"):
        stored |= load_file(file)
    return {
        name: tensor.float() * stored.get(f"{name}_scale", torch.ones(())).float()
        for name, tensor in stored.items()
    }
