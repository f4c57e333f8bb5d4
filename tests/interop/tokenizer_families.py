"""Small tokenizers, trained here, with the pipeline of each model family's tokenizer.json."""

# ruff: noqa: C408, RUF001

import functools
import json

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

QWEN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3 = QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
NEMO = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN35 = QWEN.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
O200K = NEMO.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
for end in (r"\p{M}]+|", r"\p{M}]*|"):
    O200K = O200K.replace(end, end[:-1] + "(?i:'s|'t|'re|'ve|'m|'ll|'d)?|")
# Escaped, because normalizing this file would turn some of the Greek into other code points.
CASED_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    "\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-"
    "\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-"
    "\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-"
    "\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-"
    "\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102"
    "\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2"
    "\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-"
    "\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3"
    "\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df"
    "\U0001e900-\U0001e943"
)
DEEPSEEK_V2 = [
    "[\r\n]",
    rf"\s?[{CASED_LETTERS}]+",
    "\\s?[!-/:-~！-／：-～‘-‟\u3000-。]+",
    r"\s+$",
    "[一-龥\u0800-一가-\ud7ff]+",
]
DEEPSEEK_V3 = [
    r"\p{N}{1,3}",
    "[一-龥\u3040-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*"
    "|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]

SPECIALS = ["<unk>", "<s>", "</s>"]
CHATML_TOKENS = ["<|im_start|>", "<|im_end|>"]
LLAMA3_TOKENS = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
DEEPSEEK_TOKENS = [
    "<｜begin▁of▁sentence｜>",
    "<｜end▁of▁sentence｜>",
    "<｜User｜>",
    "<｜Assistant｜>",
]
GLM_TOKENS = ["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<think>", "</think>"]
HARMONY_TOKENS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]
FLAGGED_TOKENS = [
    AddedToken("<left>", lstrip=True, normalized=False),
    AddedToken("<right>", rstrip=True, normalized=False),
    AddedToken("<right>>", normalized=False),
    AddedToken("<both>", lstrip=True, rstrip=True),
    AddedToken("ing", single_word=True),
    AddedToken("ﬁn de", normalized=True),
]


def byte_level(patterns, *more):
    splits = [pre.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre.Sequence([*splits, *more, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


SPACE_MARK = normalizers.Replace(" ", "▁")
FALLBACK = {"byte_fallback": True, "unk_token": "<unk>", "fuse_unk": True}
WHOLE_WORDS = {"ignore_merges": True}
DEEPSEEK_ADDED = [AddedToken(token, normalized=True) for token in DEEPSEEK_TOKENS]

GEMMA = dict(normalizer=SPACE_MARK, split=pre.Split(" ", "merged_with_previous"), model=FALLBACK)

# Qwen3-Next and Qwen3-VL have "qwen", and DeepSeek-V3.2 and V4 have "deepseek-v3".
FAMILIES = {
    "qwen": dict(normalizer=normalizers.NFC(), split=byte_level([QWEN]), added=CHATML_TOKENS),
    "llama3": dict(
        split=byte_level([LLAMA3]),
        model=WHOLE_WORDS,
        added=LLAMA3_TOKENS,
        template="<|begin_of_text|> $A",
    ),
    "mistral": dict(
        split=pre.Metaspace(prepend_scheme="first", split=False), model=FALLBACK, template="<s> $A"
    ),
    "mistral-legacy": dict(
        normalizer=normalizers.Sequence([normalizers.Prepend("▁"), SPACE_MARK]),
        model=FALLBACK,
        added=FLAGGED_TOKENS,
        template="<s> $A </s>",
    ),
    "nemo": dict(split=byte_level([NEMO]), model=WHOLE_WORDS, template="<s> $A"),
    "deepseek-v2": dict(split=byte_level(DEEPSEEK_V2, pre.Digits(individual_digits=True))),
    "deepseek-v3": dict(
        normalizer=normalizers.Sequence([]), split=byte_level(DEEPSEEK_V3), added=DEEPSEEK_ADDED
    ),
    "ernie": dict(normalizer=SPACE_MARK, model=FALLBACK),
    "qwen3.5": dict(normalizer=normalizers.NFC(), split=byte_level([QWEN35]), added=CHATML_TOKENS),
    "qwen3-embedding": dict(
        normalizer=normalizers.NFC(),
        split=byte_level([QWEN]),
        added=["<|endoftext|>", *CHATML_TOKENS],
        template="$A <|endoftext|>",
    ),
    "glm": dict(split=byte_level([LLAMA3]), model=WHOLE_WORDS, added=GLM_TOKENS),
    "minimax": dict(
        normalizer=normalizers.NFC(),
        split=byte_level([], pre.Split(Regex(O200K), "removed", invert=True)),
        added=["]~!b[", "]~b]", "[e~["],
    ),
    "gpt-oss": dict(split=byte_level([O200K]), model=WHOLE_WORDS, added=HARMONY_TOKENS),
    "gemma3": dict(
        **GEMMA,
        added=["<bos>", "<start_of_turn>", "<end_of_turn>", "\n", "\n\n", "▁▁", "▁▁▁"],
        template="<bos> $A",
    ),
    "gemma4": dict(**GEMMA, added=["<bos>", "<|turn>", "<turn|>", "<|channel>", "<channel|>"]),
}

# Options that none of the families uses.
OTHERS = {
    "nfkc": dict(normalizer=normalizers.NFKC(), split=pre.ByteLevel(), added=FLAGGED_TOKENS),
    "nfd": dict(normalizer=normalizers.NFD(), split=pre.Metaspace(), model={"unk_token": "<unk>"}),
    "nfkd": dict(
        normalizer=normalizers.Sequence(
            [normalizers.NFKD(), normalizers.Replace(Regex(" +"), " ")]
        ),
        split=pre.Sequence([pre.Digits(), pre.Metaspace(prepend_scheme="never")]),
        model={"unk_token": "<unk>", "fuse_unk": True},
    ),
    "first": dict(split=pre.Sequence([pre.Digits(), pre.Metaspace(prepend_scheme="first")])),
    "lines": dict(split=byte_level([r"^\S|[^\S\n]+$|\d*"])),
    **{
        f"{behavior}-{invert}": dict(
            split=byte_level([], pre.Split(Regex(r"\s"), behavior, invert))
        )
        for behavior in ["removed", "merged_with_previous", "merged_with_next", "contiguous"]
        for invert in [False, True]
    },
}


@functools.cache
def learn(texts, is_byte_level):
    """Merges are learned across word boundaries, so that any wrong split changes the ids."""
    draft = Tokenizer(models.BPE())
    draft.pre_tokenizer = byte_level([]) if is_byte_level else pre.Metaspace(split=False)
    trainer = trainers.BpeTrainer(
        vocab_size=3000,
        special_tokens=SPECIALS,
        initial_alphabet=pre.ByteLevel.alphabet() if is_byte_level else ["\0"],
        limit_alphabet=400,
        show_progress=False,
    )
    draft.train_from_iterator([text.replace("unmergeable", "") for text in texts], trainer)
    learned = json.loads(draft.to_str())["model"]
    vocab = learned["vocab"]
    # No merge makes the first of these; the rest leave a few bytes without a fallback.
    for token in ["Ġunmergeable", *(f"<0x{byte:02X}>" for byte in range(256) if byte != 0x8D)]:
        vocab[token] = len(vocab)
    return vocab, [tuple(merge) for merge in learned["merges"]]


def train(texts, normalizer=None, split=None, model=None, added=(), template=None):
    tokenizer = Tokenizer(models.BPE(*learn(texts, "ByteLevel" in repr(split)), **model or {}))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = split
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.add_tokens(list(added))
    if template:
        names = [(name, tokenizer.token_to_id(name)) for name in template.split() if name != "$A"]
        tokenizer.post_processor = processors.Sequence(
            [processors.ByteLevel(), processors.TemplateProcessing(template, special_tokens=names)]
        )
    return tokenizer
