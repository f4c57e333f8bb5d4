"""Token ids and samples, judged by the tokenizers library."""

# ruff: noqa: RUF001

import functools
import json
import random
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from texts import (
    PROSE,
    TRAINING,
    corpus,
    expect_ids,
    load_samples,
    print_tokens,
    random_texts,
    write_records,
)
from tokenizer_families import FAMILIES, OTHERS, train

PUBLISHED = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smolvlm": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
# These split text as another family does.
REPEATS = ["qwen3-embedding", "glm", "gemma4"]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "你好"},
    {"role": "assistant", "content": "Hello"},
]


@functools.cache
def reference(name):
    if name in PUBLISHED:
        return Tokenizer.from_file(hf_hub_download(PUBLISHED[name], "tokenizer.json"))
    return Tokenizer.from_str(train(TRAINING, **(FAMILIES | OTHERS)[name]).to_str())


def save(folder, name):
    reference(name).save(str(folder / "tokenizer.json"))
    return reference(name)


def encode(folder, texts):
    path = write_records(folder / "texts.jsonl", texts)
    return print_tokens("encode", folder / "tokenizer.json", path)


def expect_same_ids(folder, tokenizer, texts):
    wanted = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    expect_ids(folder / "tokenizer.json", texts, [encoding.ids for encoding in wanted])


@pytest.mark.parametrize("name", [*PUBLISHED, *FAMILIES, *OTHERS])
def test_ids_match(tmp_path, name):
    expect_same_ids(tmp_path, save(tmp_path, name), PROSE + random_texts(2, 2000))


@pytest.mark.parametrize("name", PUBLISHED)
def test_file_as_published(tmp_path, name):
    (tmp_path / "tokenizer.json").symlink_to(hf_hub_download(PUBLISHED[name], "tokenizer.json"))
    expect_same_ids(tmp_path, reference(name), PROSE)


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


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in REPEATS])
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
        (
            "glm",
            ["[gMASK]"],
            "[gMASK]<sop><|system|>Be brief.<|user|>你好<|assistant|></think>Hello",
        ),
        (
            "minimax",
            ["]~!b["],
            "]~!b[]~b]system\nBe brief.[e~[\n]~b]user\n你好[e~[\n]~b]ai\nHello[e~[\n",
        ),
        (
            "gpt-oss",
            ["<|start|>"],
            "<|start|>developer<|message|># Instructions\n\nBe brief.\n\n<|end|>"
            "<|start|>user<|message|>你好<|end|>"
            "<|start|>assistant<|channel|>final<|message|>Hello<|end|>",
        ),
        (
            "gemma3",
            ["<bos>", "<start_of_turn>"],
            "<bos><start_of_turn>user\nBe brief.\n\n你好<end_of_turn>\n"
            "<start_of_turn>model\nHello<end_of_turn>\n",
        ),
        (
            "gemma4",
            ["<bos>", "<|turn>"],
            "<bos><|turn>system\nBe brief.<turn|>\n<|turn>user\n你好<turn|>\n"
            "<|turn>model\nHello<turn|>\n",
        ),
    ],
    ids=["chatml", "llama3", "deepseek", "plain", "glm", "minimax", "gpt-oss", "gemma3", "gemma4"],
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


def spelled_chat(folder, tokenizer, messages):
    path = write_records(folder / "chat.jsonl", [{"messages": messages}])
    return "".join(map(tokenizer.id_to_token, load_samples(folder, path, 1, 512)[1]))


@pytest.mark.parametrize("name", ["granite", "smolvlm"])
def test_chat_is_the_published_template(tmp_path, name):
    tokenizer = save(tmp_path, name)
    config = Path(hf_hub_download(PUBLISHED[name], "tokenizer_config.json")).read_text()
    (rendered,), _ = render_jinja_template(
        [CHAT], chat_template=json.loads(config)["chat_template"]
    )
    assert spelled_chat(tmp_path, tokenizer, CHAT) == "".join(tokenizer.encode(rendered).tokens)


@pytest.mark.parametrize(
    ("name", "model_type", "spelled"),
    [
        ("glm", "glm_moe_dsa", "[gMASK]<sop><|assistant|><think>Hm</think>Yes"),
        ("glm", "glm4_moe", "<think>ĊHmĊ</think>ĊĊYesĊ"),  # As earlier releases have it.
        (
            "gpt-oss",
            "gpt_oss",
            "<|start|>assistant<|channel|>analysis<|message|>Hm<|end|>"
            "<|start|>assistant<|channel|>final<|message|>Yes<|end|>",
        ),
    ],
)
def test_reasoning_is_marked(tmp_path, name, model_type, spelled):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    answer = {"role": "assistant", "reasoning_content": "Hm", "content": "Yes"}
    assert spelled_chat(tmp_path, save(tmp_path, name), [answer]) == spelled


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_every_sample_for_gemma_starts_with_bos(tmp_path, name):
    tokenizer, text = save(tmp_path, name), "\n".join(PROSE)
    bos, ids = tokenizer.token_to_id("<bos>"), tokenizer.encode(text, add_special_tokens=False).ids
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    windows = [[bos, *ids[i : i + 49]] for i in range(0, 3 * 49, 49)]

    assert load_samples(tmp_path, tmp_path / "text.txt", 3, 50)[1:] == windows
    assert (
        load_samples(tmp_path, write_records(tmp_path / "a.jsonl", [text]), 1, 50)[1] == windows[0]
    )
    assert {sample[0] for sample in load_samples(tmp_path, "-", 100, 50)[1:]} == {bos}


def test_built_in_text_goes_round_its_records(tmp_path):
    tokenizer = save(tmp_path, "nemo")
    texts = [
        record.get("text") or "".join(turn["content"] + "\n" for turn in record["messages"])
        for record in corpus("evaluation")
    ]
    records = [tokenizer.encode(text).ids for text in texts]
    wanted = [ids[:16] for ids in records] + [ids[:1] + ids[16:31] for ids in records[:3]]
    assert load_samples(tmp_path, "-", len(wanted), 16)[1:] == wanted
