"""Texts for the tokenizers' tests, and the tool that shows what requant makes of them."""

# ruff: noqa: RUF001

import json
import os
import random
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
PRINT_TOKENS = os.environ.get("PRINT_TOKENS", ROOT / "build/tests/print-tokens")

# fmt: off
FRAGMENTS = [
    *" \t\n\r\v\f\0\x1c\x7f\x85\xa0\xad\u1680\u180e\u2003\u200b\u2028\u3000\ufeff", "  ", " \n",
    "\r\n", "\n\n", "    ", "'s", "'S", "'ſ", "'LL", "'re", "the", " the", "The", "HTTPServer",
    "ing", " unmergeable", "ǅ", "ß", "İ", "1", "23", "4567", "٣", "½", "Ⅷ", "①", *".,!/_-$+<>|▁",
    "中", "文字", "。", "，", "かな", "カ", "한글", "\u1112\u1161\u11ab", "é", "e\u0301",
    "\u0323\u0307", "\u212b", "ﬁn de", "fin de", "Ａ", "привет", "हिन्दी", "𐐀", "𠀀", "😀", "👩‍👩‍👧",
    "❤️", "🇨🇳", "<s>", "</s>", "<|im_start|>", "<|eot_id|>", "<｜User｜>", "<left>", "<right>",
    "<both>",
]
# fmt: on


def random_texts(seed, count):
    rng = random.Random(seed)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randrange(24))) for _ in range(count)]


def corpus(name):
    with (ROOT / f"src/text/corpus/{name}.jsonl").open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


# English, Chinese, code and mathematics.
PROSE = [record["text"] for record in corpus("calibration") if "text" in record]
TRAINING = (
    *(text[start : start + 80] for text in PROSE for start in range(0, 400, 80)),
    *random_texts(1, 1500),
)


def run_tool(*words):
    # The time limit is far above linear time, and far below quadratic time on the long texts.
    return subprocess.run(
        [PRINT_TOKENS, *map(str, words)], capture_output=True, text=True, timeout=30, check=False
    )


def print_tokens(*words):
    run = run_tool(*words)
    assert run.returncode == 0, run.stderr
    return [json.loads(line) for line in run.stdout.splitlines()]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def load_samples(folder, path, count, length):
    """The openers, then the samples."""
    return print_tokens("evaluation", folder, path, count, length, 1 << 20)


def expect_ids(path, texts, wanted):
    """`path` is the tokenizer's file."""
    all_found = print_tokens("encode", path, write_records(path.with_name("texts.jsonl"), texts))
    for text, found, ids in zip(texts, all_found, wanted, strict=True):
        is_same = found == ids  # pytest is slow to explain long lists
        assert is_same, f"{text[:200]!a}: {found[:50]}, not {ids[:50]}"
