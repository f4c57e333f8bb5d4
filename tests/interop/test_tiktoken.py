"""Kimi's tokenizer, a tiktoken.model and a Python class, judged by the tiktoken library."""

import base64
import functools
import itertools
import json
import unicodedata

import pytest
import tiktoken
import torch
from transformers.convert_slow_tokenizer import bytes_to_unicode

from benchmarks.program import requant
from families import MIXTURES, new_model, perplexity
from texts import PROSE, TRAINING, expect_ids, load_samples, random_texts, run_tool, write_records
from tokenizer_families import learn

UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
BRANCHES = [
    r"[\p{Han}]+",
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
]
# By their distance from the last rank.
SPECIALS = {
    0: "[BOS]",
    2: "<|im_end|>",
    3: "<|im_user|>",
    4: "<|im_assistant|>",
    6: "<|start_header_id|>",
    10: "<|im_system|>",
    17: "<|im_middle|>",
    255: "[PAD]",
}
BYTES = [bytes([byte]) for byte in range(256)]


@functools.cache
def trained_tokens():
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    _, merges = learn(TRAINING, True)
    merged = [bytes(byte_of[letter] for letter in "".join(pair)) for pair in merges]
    return list(dict.fromkeys([*BYTES, *merged, b" unmergeable"]))


def write_release(folder, tokens, branches=BRANCHES, module="tokenization_kimi"):
    """The files of a release, and the encoding that its class makes of them."""
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_text("".join(lines))
    listed = "".join(f'        r"""{branch}""",\n' for branch in branches)
    (folder / f"{module}.py").write_text(f'    pat_str = "|".join([\n{listed}    ])\n')
    named = {len(tokens) + offset: text for offset, text in SPECIALS.items()}
    config = {
        "auto_map": {"AutoTokenizer": [f"{module}.TikTokenTokenizer", None]},
        "added_tokens_decoder": {id: {"content": text} for id, text in named.items()},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    special_ids = range(len(tokens), len(tokens) + 256)
    encoding = tiktoken.Encoding(
        "kimi",
        pat_str="|".join(branches),
        mergeable_ranks={token: rank for rank, token in enumerate(tokens)},
        special_tokens={named.get(id, f"<|reserved_token_{id}|>"): id for id in special_ids},
    )
    return functools.partial(encoding.encode, allowed_special="all")


def expect_same_ids(folder, tokens, texts):
    encode = write_release(folder, tokens)
    expect_ids(folder / "tiktoken.model", texts, [encode(text) for text in texts])


def test_ids_match(tmp_path):
    tokens = trained_tokens()
    reserved = "".join(f"<|reserved_token_{len(tokens) + n}|>" for n in (0, 1, 254, 256))
    specials = [f"a [BOS]b<|im_end|> <|im_end{reserved}[PAD]"]
    long_words = [unit * 20_000 + "." for unit in ("there", " ", "\n", "A", "7", "中")]
    expect_same_ids(tmp_path, tokens, PROSE + random_texts(2, 2000) + specials + long_words)


def test_ranks_need_no_order_of_merging(tmp_path):
    """A join may then rank before its parts, and ties between places are common."""
    expect_same_ids(tmp_path, trained_tokens()[::-1], PROSE[:20] + random_texts(3, 500))


def kind_of(point):
    """None for what is newer than Unicode 3.2, ideographs aside, as PCRE2 may not know it."""
    category = unicodedata.ucd_3_2_0.category(chr(point))
    script = unicodedata.name(chr(point), "").partition(" ")[0]
    return (category, script) if script == "CJK" or category not in ("Cn", "Co", "Cs") else None


def test_every_kind_of_character_is_split_alike(tmp_path):
    """Every byte joins "a", "A" and the last byte of "中", unless a word ends between them."""
    tokens = BYTES + [last + byte for last in (b"a", b"A", b"\xad") for byte in BYTES]
    tokens += [byte + b"a" for byte in BYTES if byte + b"a" not in tokens]
    runs = [list(run) for kind, run in itertools.groupby(range(0x33000), kind_of) if kind]
    edges = [chr(point) for run in runs for point in (run[0], run[-1])]
    expect_same_ids(tmp_path, tokens, [f"a{edge}a 中{edge} A{edge}\n" for edge in edges])


def test_chat_has_kimi_markers(tmp_path):
    encode = write_release(tmp_path, trained_tokens())
    turns = {"system": "Be brief.", "user": "你好", "assistant": "Hello"}
    messages = [{"role": role, "content": text} for role, text in turns.items()]
    rendered = "".join(
        f"<|im_{role}|>{role}<|im_middle|>{text}<|im_end|>" for role, text in turns.items()
    )
    path = write_records(tmp_path / "chat.jsonl", [{"messages": messages}])
    assert load_samples(tmp_path, path, 1, 512) == [encode("<|im_system|>"), encode(rendered)]


def test_default_commands_calibrate_and_evaluate(tmp_path):
    source, variant = tmp_path / "source", MIXTURES["kimi-k2"].changed(vocab_size=512)
    model = new_model(variant)
    model.save_pretrained(source)
    (source / "config.json").write_text(json.dumps(variant.config()))
    encode = write_release(source, BYTES)
    text = write_records(tmp_path / "text.jsonl", PROSE[:1])
    expected = perplexity(model.float(), [torch.tensor([encode(PROSE[0])[:64]])])

    assert requant("inspect", source)["has_tokenizer"]
    assert requant("quantize", source, tmp_path / "out", "--samples", "2")["method"] == "smooth"
    result = requant("eval", source, tmp_path / "out", "--text", text, "--seq-len", "64")
    assert result["models"][0]["perplexity"] == pytest.approx(expected, rel=1e-3)
    # Earlier releases could not read this tokenizer, and so began such folders by rounding.
    requant("quantize", source, tmp_path / "begun", "--method", "rtn")
    assert requant("quantize", source, tmp_path / "begun")["method"] == "rtn"


def replace_in(name, old, new):
    def edit(folder):
        text = (folder / name).read_text()
        assert old in text
        (folder / name).write_text(text.replace(old, new, 1))

    return edit


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: write_release(folder, BYTES, module="other"), "class other.TikToken"),
        (replace_in("tokenization_kimi.py", "{1,3}", ""), "tokenization_kimi.py: does not split"),
        (lambda folder: write_release(folder, BYTES, [*BRANCHES[:4], "_", *BRANCHES[4:]]), "split"),
        (replace_in("tiktoken.model", "YWI= 256\n", ""), "has 256 tokens, but added_tokens"),
        (replace_in("tiktoken.model", "YWI= 256", "YWI= 25"), "line 257 is not"),
        (replace_in("tiktoken.model", "YWI=", "YQ=="), "line 257 is not a new token"),
        (replace_in("tiktoken.model", "YWI=", "YW!="), "line 257 is not"),
        (replace_in("tiktoken.model", "YWI=", "YWJj" * 342), "at most 1024 bytes"),
        (replace_in("tiktoken.model", "AA==", "AAA="), "no token for the byte 0x00"),
        (replace_in("tiktoken.model", "AA==", "version https://git-lfs.github.com/spec/v1"), "LFS"),
    ],
)
def test_unknown_and_damaged_releases_are_refused(tmp_path, damage, words):
    write_release(tmp_path, [*BYTES, b"ab"])
    damage(tmp_path)
    run = run_tool("evaluation", tmp_path, "-", 1, 8, 1024)
    assert run.returncode == 2
    assert words in run.stderr
