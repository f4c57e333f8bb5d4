"""Writing checkpoint folders."""

import json
import struct
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.shapes import Config, Entry

Tensors = dict[str, torch.Tensor]

INDEX = "model.safetensors.index.json"


def write_folder(folder: Path, config: Config, shards: Iterable[Tensors], count: int) -> None:
    """Takes the `count` shards one at a time, so that a generator need not hold them all."""
    paths = start_folder(folder, count)
    for path, tensors in zip(paths, shards, strict=True):
        save_file(tensors, path, metadata={"format": "pt"})
    finish_folder(folder, config, paths)


def write_sparse_folder(folder: Path, config: Config, shards: list[list[Entry]]) -> None:
    """Tensor data is left as holes, which read as zeros and take no space."""
    paths = start_folder(folder, len(shards))
    for path, entries in zip(paths, shards, strict=True):
        write_sparse_shard(path, entries)
    finish_folder(folder, config, paths)


def write_sparse_shard(path: Path, entries: list[Entry]) -> None:
    header: Config = {"__metadata__": {"format": "pt"}}
    end = 0
    for entry in entries:
        offsets = [end, end + entry.size]
        header[entry.name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": offsets}
        end += entry.size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        start = file.tell()
        file.truncate(start + end)
        for entry in entries:
            if entry.data:
                file.seek(start + header[entry.name]["data_offsets"][0])
                file.write(entry.data)


def start_folder(folder: Path, count: int) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    return [folder / f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]


def finish_folder(folder: Path, config: Config, shards: list[Path]) -> None:
    """The config comes last: a folder that has one is whole."""
    weight_map = {name: shard.name for shard in shards for name in tensor_names(shard)}
    index = {"metadata": {"total_size": sum(map(data_size, shards))}, "weight_map": weight_map}
    (folder / INDEX).write_text(json.dumps(index, indent=2))
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def tensor_names(shard: Path) -> list[str]:
    return [name for name in json.loads(header_of(shard)) if name != "__metadata__"]


def data_size(shard: Path) -> int:
    return shard.stat().st_size - 8 - len(header_of(shard))


def header_of(shard: Path) -> bytes:
    with shard.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        return file.read(length)
