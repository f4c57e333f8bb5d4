"""A task score: the model completes word pairs, such as "Oslo: Norway", after others of their kind.

The pairs are those of Google's analogy questions (Mikolov et al., 2013, arXiv:1301.3781), a file
that gensim ships as `test/test_data/questions-words.txt`.
"""

import random
from pathlib import Path
from typing import Any, TypedDict

from benchmarks.samples import Sample

EXAMPLES = 4  # The first pairs of a list, which show its kind and are not scored.
LIST_PAIRS = 48


class PairList(TypedDict):
    ids: Sample
    answers: list[list[int]]  # The start and the end of each, with the line break after it.


def read_kinds(file: Path) -> list[list[tuple[str, str]]]:
    """A line with a colon begins a kind. Every other line has two pairs."""
    kinds: list[set[tuple[str, str]]] = []
    for words in map(str.split, file.read_text(encoding="utf-8").splitlines()):
        if words[0] == ":":
            kinds.append(set())
        else:
            kinds[-1].add((words[0], words[1]))
    return [random.Random(0).sample(sorted(pairs), len(pairs)) for pairs in kinds]


def list_of(pairs: list[tuple[str, str]], tokenizer: Any) -> PairList:
    ids, answers = [], []
    for question, answer in pairs:
        ids += tokenizer.encode(f"{question}:", add_special_tokens=False)
        start = len(ids)
        ids += tokenizer.encode(f" {answer}\n", add_special_tokens=False)
        answers.append([start, len(ids)])
    return {"ids": ids, "answers": answers[EXAMPLES:]}


def pair_lists(file: Path, tokenizer: Any) -> list[PairList]:
    return [
        list_of(pairs[first : first + LIST_PAIRS], tokenizer)
        for pairs in read_kinds(file)
        for first in range(0, len(pairs) - EXAMPLES, LIST_PAIRS)
    ]


def marks(pairs: PairList, favourites: list[int]) -> list[bool]:
    """Whether greedy decoding gives each answer. `favourites` has the choice after each token."""
    ids = pairs["ids"]
    return [favourites[start - 1 : end - 1] == ids[start:end] for start, end in pairs["answers"]]
