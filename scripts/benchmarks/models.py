"""Fetching models, and running folders in transformers."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download  # type: ignore[import-not-found, unused-ignore]
from transformers import (  # type: ignore[import-not-found, unused-ignore]
    AutoModelForCausalLM,
    AutoTokenizer,
)

SIDE_FILES = ["generation_config.json", "tokenizer.json", "tokenizer_config.json"]


def download(name: str) -> Path:
    """A model of one shard, as links into the Hugging Face cache."""
    files = ["config.json", "model.safetensors", *SIDE_FILES]
    return Path(snapshot_download(name, allow_patterns=files))


class StrictLoader:
    """transformers only warns of tensors that it lacks or does not use; here that is a failure."""

    @classmethod
    def from_pretrained(cls, folder: Path, dtype: torch.dtype | str) -> Any:
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, output_loading_info=True
        )
        problems = {kind: list(keys) for kind, keys in report.items() if keys}
        assert not problems, problems
        return model


def load_model(folder: Path, dtype: torch.dtype | str = torch.float32) -> Any:
    return StrictLoader.from_pretrained(folder, dtype=dtype)


def load_tokenizer(folder: Path) -> Any:
    return AutoTokenizer.from_pretrained(folder)


def logits_of(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return model(tokens, use_cache=False).logits.float()
