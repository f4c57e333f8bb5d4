"""The checkpoints that benchmarks read: a few layers of large models, random or sparse."""

import argparse
import json
import os
import random
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks.block_fp8 import E4M3_MAX, to_block_fp8
from benchmarks.folders import (
    Tensors,
    finish_folder,
    start_folder,
    write_folder,
    write_sparse_folder,
    write_sparse_shard,
)
from benchmarks.models import SIDE_FILES
from benchmarks.shapes import (
    BLOCK,
    GPT_OSS,
    KIMI,
    QWEN3_VL,
    QWQ,
    R1,
    V4,
    Config,
    Entry,
    entries_of,
    with_scales,
)

# A little over 2 GB each. The vocabulary is cut because whole embeddings, which are only
# copied, would outweigh two layers.
TWO_LAYERS: Config = {"vocab_size": 4096, "num_hidden_layers": 2}
SLICES: dict[str, Config] = {
    "r1": R1
    | TWO_LAYERS
    | {"first_k_dense_replace": 1, "num_nextn_predict_layers": 0, "n_routed_experts": 32},
    "qwq": QWQ | TWO_LAYERS,
    "kimi": KIMI | TWO_LAYERS | {"first_k_dense_replace": 0, "n_routed_experts": 28},
    "v4": V4 | TWO_LAYERS | {"n_routed_experts": 64},
    "qwen3-vl": QWEN3_VL | TWO_LAYERS | {"num_experts": 104},
    "gpt-oss": GPT_OSS | TWO_LAYERS | {"num_local_experts": 72},
}
TINY: Config = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "moe_intermediate_size": 128,
    "num_attention_heads": 8,
}

POOL_BYTES = 16 << 20
CODE_DEVIATION = 100


def slice_of(model: str, tiny: bool, times: int = 1) -> Config:
    """The config of a model's slice, or of one that is `times` as large."""
    config = dict(SLICES[model])
    if tiny:
        config |= {key: value for key, value in TINY.items() if key in config}
    for key in config.keys() & {"vocab_size", "num_hidden_layers", "first_k_dense_replace"}:
        config[key] *= times
    return config


@contextmanager
def generated(
    name: str, config: Config, write: Callable[[Path, Config], None], options: argparse.Namespace
) -> Iterator[Path]:
    """A source in the work folder, which stays there for the next run if `options.keep`."""
    folder = options.work / f"{'tiny-' if options.tiny else ''}source-{name}"
    try:
        if not (folder / "config.json").exists():
            print(f"Making {folder}", file=sys.stderr)
            write(folder, config)
        yield folder
    finally:
        if not options.keep:
            shutil.rmtree(folder, ignore_errors=True)


def write_random(folder: Path, config: Config) -> None:
    torch.manual_seed(0)
    shards = cut(entries_of(config), config["num_hidden_layers"])
    write_folder(folder, config, map(random_shard, shards), len(shards))


def write_repeated(folder: Path, config: Config) -> None:
    """Quicker than `write_random`: every layer is a copy of the first."""
    torch.manual_seed(0)
    tensors = random_shard(entries_of(config | {"num_hidden_layers": 1}))
    first = {name: tensor for name, tensor in tensors.items() if layer_of(name) == 0}
    copies = [
        {name.replace(".0.", f".{number}."): tensor for name, tensor in first.items()}
        for number in range(1, config["num_hidden_layers"])
    ]
    write_folder(folder, config, [tensors, *copies], 1 + len(copies))


def write_pooled(folder: Path, config: Config) -> None:
    """As quick as the disk: all FP8 codes are stretches of one random pool."""
    torch.manual_seed(0)
    random.seed(0)
    codes = (torch.randn(POOL_BYTES) * CODE_DEVIATION).clamp_(-E4M3_MAX, E4M3_MAX)
    pool = memoryview(bytes_of(codes.to(torch.float8_e4m3fn)))
    entries = list(with_scales(entries_of(config)))
    (path,) = start_folder(folder, 1)
    write_sparse_shard(path, entries)
    with path.open("r+b") as file:
        file.seek(-sum(entry.size for entry in entries), os.SEEK_END)
        for entry in entries:
            is_fp8 = entry.dtype == "F8_E4M3"
            file.writelines(stretches(pool, entry.size) if is_fp8 else [unit_gain_bytes(entry)])
    finish_folder(folder, config, [path])


def stretches(pool: memoryview, size: int) -> Iterator[memoryview]:
    step = len(pool) // 4
    for done in range(0, size, step):
        start = random.randrange(len(pool) - step)
        yield pool[start : start + min(step, size - done)]


def unit_gain_bytes(entry: Entry) -> bytes:
    """Values that keep activations near 1, so that the router spreads the tokens."""
    values, columns = torch.randn(entry.shape), entry.shape[-1]
    if entry.name.endswith("_scale_inv"):
        values = (0.3 * values).exp() / (CODE_DEVIATION * (columns * BLOCK) ** 0.5)
    elif entry.name.endswith("norm.weight"):
        values = (0.3 * values).exp()
    elif entry.name.endswith("bias"):
        values *= 0.002
    elif "embed_tokens" not in entry.name:
        values /= columns**0.5
    return bytes_of(values.bfloat16() if entry.dtype == "BF16" else values)


def bytes_of(tensor: torch.Tensor) -> bytes:
    return bytes(tensor.view(torch.uint8).numpy().data)


def write_first_layer(folder: Path, model: Path) -> Path:
    """A downloaded model without its other layers."""
    config = json.loads((model / "config.json").read_text()) | {"num_hidden_layers": 1}
    tensors = load_file(model / "model.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if layer_of(name) in (None, 0)}
    write_folder(folder, config, [kept], 1)
    for name in SIDE_FILES:
        shutil.copyfile(model / name, folder / name)
    return folder


def layer_of(name: str) -> int | None:
    return int(name.split(".")[2]) if name.startswith("model.layers.") else None


def write_sparse(folder: Path, config: Config, shard_count: int) -> list[Entry]:
    """Returns the tensors written, scales included."""
    shards = [list(with_scales(shard)) for shard in cut(entries_of(config), shard_count)]
    write_sparse_folder(folder, config, shards)
    return [entry for shard in shards for entry in shard]


def cut(entries: list[Entry], count: int) -> list[list[Entry]]:
    """Shards of about equal size."""
    total = sum(entry.size for entry in entries)
    shards: list[list[Entry]] = [[] for _ in range(count)]
    offset = 0
    for entry in entries:
        shards[offset * count // total].append(entry)
        offset += entry.size
    return shards


def random_shard(entries: list[Entry]) -> Tensors:
    tensors: Tensors = {}
    for entry in entries:
        if entry.dtype == "F8_E4M3":
            tensors |= to_block_fp8(entry.name, random_weight(*entry.shape))
        elif entry.dtype in ("BF16", "F32"):
            values = random_weight(*entry.shape)
            tensors[entry.name] = values.bfloat16() if entry.dtype == "BF16" else values
        else:
            tensors |= {part.name: random_part(part) for part in with_scales([entry])}
    return tensors


def random_part(entry: Entry) -> torch.Tensor:
    """Codes or scales, drawn on their own. Decoding takes as long whatever they are."""
    if entry.data:
        return torch.frombuffer(bytearray(entry.data), dtype=torch.int32)
    if entry.dtype == "BF16":
        return torch.empty(entry.shape).uniform_(0.004, 0.01).bfloat16()
    if entry.dtype == "F8_E4M3":
        return (
            (torch.randn(entry.shape) * CODE_DEVIATION)
            .clamp_(-E4M3_MAX, E4M3_MAX)
            .to(torch.float8_e4m3fn)
        )
    low, high = (115, 121) if ".scale" in entry.name or "_scales" in entry.name else (0, 256)
    dtypes = {
        "I32": torch.int32,
        "I8": torch.int8,
        "U8": torch.uint8,
        "F8_E8M0": torch.float8_e8m0fnu,
    }
    stored = torch.randint(low, high, (entry.size,), dtype=torch.uint8)
    return stored.view(dtypes[entry.dtype]).view(entry.shape)


def random_weight(*shape: int) -> torch.Tensor:
    """Gaussian, with rows and columns of uneven size as in trained weights."""
    rows = torch.empty(*shape[:-1], 1).log_normal_(0, 0.3)
    columns = torch.empty(shape[-1]).log_normal_(0, 0.3)
    return torch.randn(shape).mul_(rows * 0.02).mul_(columns)
