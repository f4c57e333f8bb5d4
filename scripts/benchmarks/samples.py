"""Text as token ids, in files that requant and the peer both read."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Sample = list[int]

CORPUS = Path(__file__).parents[2] / "src" / "text" / "corpus"


def read_records(file: Path) -> list[dict[str, Any]]:
    with file.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def read_samples(file: Path) -> list[Sample]:
    return [record["input_ids"] for record in read_records(file)]


def write_samples(file: Path, samples: Iterable[Sample]) -> Path:
    file.write_text("".join(json.dumps({"input_ids": sample}) + "\n" for sample in samples))
    return file


def built_in_texts(name: str, tokenizer: Any) -> list[str]:
    """The records of "calibration" or "evaluation", with dialogues in the model's template."""
    return [
        record.get("text") or tokenizer.apply_chat_template(record["messages"], tokenize=False)
        for record in read_records(CORPUS / f"{name}.jsonl")
    ]


def is_chinese(text: str) -> bool:
    return sum("\u4e00" <= character <= "\u9fff" for character in text) > len(text) / 2


def spread_windows(tokens: list[int], count: int, length: int) -> list[Sample]:
    """The start of each of `count` equal parts."""
    step = len(tokens) // count
    if step < length:
        raise SystemExit(f"{count} windows of {length} tokens do not fit in {len(tokens)} tokens.")
    return [tokens[part * step :][:length] for part in range(count)]
