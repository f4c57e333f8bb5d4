"""Token ids and samples, judged by the tokenizers library."""

# ruff: noqa: RUF001

import functools
import json
import os
import random
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tokenizer_families import FAMILIES, OTHERS, train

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


@functools.cache
def reference(name):
    if name == "smollm2":
        path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
        return Tokenizer.from_file(path)
    lines = [text[start : start + 80] for text in PROSE for start in range(0, 400, 80)]
    trained = train(lines + random_texts(1, 1500), **(FAMILIES | OTHERS)[name])
    return Tokenizer.from_str(trained.to_str())


def print_tokens(*words):
    # The time limit is far above linear time, and far below quadratic time on the long texts.
    run = subprocess.run(
        [PRINT_TOKENS, *map(str, words)], capture_output=True, text=True, timeout=30, check=False
    )
    assert run.returncode == 0, run.stderr
    return [json.loads(line) for line in run.stdout.splitlines()]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def save(folder, name):
    reference(name).save(str(folder / "tokenizer.json"))
    return reference(name)


def encode(folder, texts):
    path = write_records(folder / "texts.jsonl", texts)
    return print_tokens("encode", folder / "tokenizer.json", path)


def expect_same_ids(folder, tokenizer, texts):
    wanted = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    for text, found, encoding in zip(texts, encode(folder, texts), wanted, strict=True):
        is_same = found == encoding.ids  # pytest is slow to explain long lists
        assert is_same, f"{text[:200]!a}: {found[:50]}, not {encoding.ids[:50]}"


def load_samples(folder, path, count, length):
    """The openers, then the samples."""
    return print_tokens("evaluation", folder, path, count, length, 1 << 20)


@pytest.mark.parametrize("name", ["smollm2", *FAMILIES, *OTHERS])
def test_ids_match(tmp_path, name):
    expect_same_ids(tmp_path, save(tmp_path, name), PROSE + random_texts(2, 2000))


def test_smollm2_file_as_published(tmp_path):
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    (tmp_path / "tokenizer.json").symlink_to(path)
    expect_same_ids(tmp_path, reference("smollm2"), PROSE)


def test_old_merge_spelling_and_sorted_keys(tmp_path):
    file = json.loads(reference("llama3").to_str())
    file["model"]["merges"] = [" ".join(pair) for pair in file["model"]["merges"]]
    (tmp_path / "tokenizer.json").write_text(json.dumps(file, sort_keys=True))
    expect_same_ids(tmp_path, reference("llama3"), PROSE)


@pytest.mark.parametrize("name", ["qwen", "mistral"])
def test_megabyte_words(tmp_path, name):
    expect_same_ids(tmp_path, save(tmp_path, name), ["there" * 200_000, " " * 50_000 + "x"])


def test_long_runs_of_combining_marks(tmp_path):
    marks = "\u0301\u0316\u0300\u0323\u0f73\u0345"
    texts = ["a" + "".join(random.Random(n).choices(marks, k=n)) for n in (2, 5, 50, 100_000)]
    expect_same_ids(tmp_path, save(tmp_path, "qwen"), texts)


@pytest.mark.parametrize("name", FAMILIES)
def test_long_runs_take_linear_time(tmp_path, name):
    """The library is itself quadratic on some of these, so it only decodes."""
    tokenizer = save(tmp_path, name)
    texts = [unit * 250_000 + "." for unit in " \nA7"]
    for text, ids in zip(texts, encode(tmp_path, texts), strict=True):
        spelled = "".join(map(tokenizer.id_to_token, ids))
        assert len(spelled.replace("<0x0A>", "\n")) - len(text) in (0, 1)  # a prefixed space


@pytest.mark.parametrize("name", ["smollm2", "llama3", "mistral-legacy"])
@pytest.mark.parametrize(("count", "length"), [(3, 50), (40, 128), (1000, 512)])
def test_plain_text_is_cut_into_windows(tmp_path, name, count, length):
    text = "\n".join(PROSE)
    ids = save(tmp_path, name).encode(text).ids
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    windows = [ids[i : i + length] for i in range(0, len(ids) - length + 1, length)]
    assert load_samples(tmp_path, tmp_path / "text.txt", count, length)[1:] == windows[:count]


def test_records_get_one_bos_and_are_cut(tmp_path):
    tokenizer = save(tmp_path, "llama3")
    texts = ["Short.", "\n".join(PROSE)]
    path = write_records(tmp_path / "a.jsonl", [*texts, "<|begin_of_text|>Short."])
    wanted = [tokenizer.encode(text).ids[:700] for text in [*texts, "Short."]]
    assert load_samples(tmp_path, path, 9, 700)[1:] == wanted


@pytest.mark.parametrize(
    ("name", "openers", "rendered"),
    [
        (
            "qwen",
            ["<|im_start|>"],
            "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n你好<|im_end|>\n"
            "<|im_start|>assistant\nHello<|im_end|>\n",
        ),
        (
            "llama3",
            ["<|begin_of_text|>", "<|start_header_id|>"],
            "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nBe brief.<|eot_id|>"
            "<|start_header_id|>user<|end_header_id|>\n\n你好<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\nHello<|eot_id|>",
        ),
        (
            "deepseek-v3",
            ["<｜begin▁of▁sentence｜>", "<｜User｜>"],
            "<｜begin▁of▁sentence｜>Be brief.<｜User｜>你好"
            "<｜Assistant｜>Hello<｜end▁of▁sentence｜>",
        ),
        ("nemo", ["<s>"], "<s>Be brief.\n你好\nHello\n"),
    ],
    ids=["chatml", "llama3", "deepseek", "plain"],
)
def test_chats_and_openers(tmp_path, name, openers, rendered):
    tokenizer = save(tmp_path, name)
    config = {"add_bos_token": name == "deepseek-v3", "bos_token": {"content": openers[0]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "你好"}]},
        {"role": "assistant", "content": "Hello"},
    ]
    path = write_records(tmp_path / "chat.jsonl", [{"messages": messages}])
    assert load_samples(tmp_path, path, 1, 512) == [
        [tokenizer.token_to_id(token) for token in openers],
        tokenizer.encode(rendered, add_special_tokens=False).ids,
    ]


def test_built_in_text_goes_round_its_records(tmp_path):
    tokenizer = save(tmp_path, "nemo")
    texts = [
        record.get("text") or "".join(turn["content"] + "\n" for turn in record["messages"])
        for record in corpus("evaluation")
    ]
    records = [tokenizer.encode(text).ids for text in texts]
    wanted = [ids[:16] for ids in records] + [ids[:1] + ids[16:31] for ids in records[:3]]
    assert load_samples(tmp_path, "-", len(wanted), 16)[1:] == wanted
