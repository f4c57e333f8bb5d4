"""What requant is asked to write, and the scheme that each layer should get when it is served."""

from fnmatch import fnmatch
from itertools import product
from typing import NamedTuple

ALWAYS_FLOAT = {"*[._]gate": "float", "*.kv_b_proj": "float"}
# Of the logits, for a model whose least exact scheme is this one.
MAX_ERROR = {"float": 0, "w8a16": 0.03, "w8a8": 0.045, "w8a8-static": 0.08, "fp8": 0.13}


def max_error(schemes):
    return max(MAX_ERROR[scheme] for scheme in schemes.values())


class Request(NamedTuple):
    flags: str
    schemes: dict  # Those allowed, by glob over vLLM's module names. The last match wins.

    def allowed(self, module):
        rules = (self.schemes | ALWAYS_FLOAT).items()
        return [scheme for pattern, scheme in rules if fnmatch(module, pattern)][-1].split()

    def unintended(self, schemes):
        return {
            name: scheme for name, scheme in schemes.items() if scheme not in self.allowed(name)
        }


STATIC = "--scheme w8a8-static"
REQUESTS = {
    "w8a8": Request("--method rtn", {"*": "w8a8"}),
    "w8a16": Request("--method rtn --scheme w8a16", {"*": "w8a16"}),
    "fp8": Request("--method rtn --scheme fp8", {"*": "fp8"}),
    "w8a8-static": Request(
        f"--method rtn {STATIC} --layer *_proj=w8a8-static", {"*": "w8a8-static"}
    ),
    "mixed": Request(
        f"--method rtn {STATIC} --layer *.self_attn.*=w8a8-static --layer *.mlp.*=w8a8",
        {"*": "w8a8", "*.self_attn.*": "w8a8-static"},
    ),
    "smooth": Request("--method smooth", {"*": "w8a8"}),
    "smooth-static": Request(
        f"--method smooth {STATIC} --layer *_proj=w8a8-static --skip *.down_proj",
        {"*": "w8a8-static", "*.down_proj": "float"},
    ),
    # Here requant decides which layers are safe as static ones.
    "default-static": Request(
        STATIC, {"*": "w8a8-static", "*.down_proj": "w8a8-static w8a8 float"}
    ),
    "default-static-moe": Request(STATIC, {"*": "w8a8", "*.self_attn.*": "w8a8-static"}),
    "best": Request("--method best", {"*": "w8a8"}),
    "best-static": Request(
        f"--method best {STATIC} --layer *_proj=w8a8-static", {"*": "w8a8-static"}
    ),
    "best-static-moe": Request(
        f"--method best {STATIC}", {"*": "w8a8", "*.self_attn.*": "w8a8-static"}
    ),
    # In these, the patterns name only part of a fused group.
    "skip": Request(
        r"--method rtn --skip re:.*\.0\.self_attn\.(k|q_a)_proj --skip *.1.mlp.*up_proj",
        {
            "*": "w8a8",
            "*.0.*qkv*": "float",
            "*.1.*.gate_up_proj": "float",
            "*.1.*.experts*": "float",
        },
    ),
    "layer": Request(
        r"--layer re:.*\.0\.self_attn\.(v|q_a)_proj=w8a8-static --layer *.1.*.o_proj=w8a16"
        " --method rtn",
        {"*": "w8a8", "*.0.*qkv*": "w8a8-static", "*.1.*.o_proj": "w8a16"},
    ),
    "int8-experts": Request(
        "--method rtn --scheme w8a16 --layer *.experts.2.up_proj=w8a8",
        {"*": "w8a16", "*.experts*": "w8a8"},
    ),
}

# The flags that choose the format, and the engine that judges it.
TARGETS = {
    "vllm": ("--engine vllm", "vllm"),
    "vllm-ascend": ("--engine vllm-ascend", "vllm-ascend"),
    "vllm-ascend-ct": ("--engine vllm-ascend --format compressed-tensors", "vllm-ascend"),
    "ascend": ("--format ascend", "vllm-ascend"),
    "ascend-legacy": ("--format ascend-legacy", None),
}


class Case(NamedTuple):
    target: str
    model: str
    request: str
    dtype: str = "bf16"

    def __str__(self):
        return "-".join(self)

    @property
    def flags(self):
        return f"{TARGETS[self.target][0]} {REQUESTS[self.request].flags}".split()

    @property
    def engine(self):
        return TARGETS[self.target][1]


MOE = "qwen3-moe deepseek-v3"
# Each row stands for all combinations of its targets, models, requests and dtypes.
TABLE = [
    ("vllm vllm-ascend", "qwen2", "w8a8 w8a8-static mixed w8a16", "bf16 fp16"),
    ("vllm vllm-ascend", "qwen2", "smooth smooth-static skip layer", "bf16"),
    ("vllm vllm-ascend", MOE, "w8a8 mixed smooth skip layer int8-experts", "bf16"),
    ("vllm vllm-ascend ascend", "qwen2-tied", "w8a8 smooth-static", "bf16"),
    ("vllm vllm-ascend ascend", "qwen2", "default-static", "bf16"),
    ("vllm vllm-ascend ascend", MOE, "default-static-moe", "bf16"),
    ("vllm", f"qwen2 {MOE}", "fp8", "bf16"),
    ("vllm", MOE, "w8a16", "bf16"),
    ("ascend", "qwen2", "w8a8 w8a8-static w8a16", "bf16 fp16"),
    ("ascend", MOE, "w8a8 mixed", "bf16 fp16"),
    ("vllm-ascend-ct", f"qwen2 {MOE}", "w8a8 skip", "bf16"),
    ("vllm vllm-ascend", "deepseek-v2 kimi-k2 ernie glm", "smooth", "bf16"),
    ("vllm vllm-ascend", "mixtral qwen2-moe", "w8a8 smooth best default-static-moe", "bf16"),
    ("vllm vllm-ascend", "qwen2-tied ernie", "best", "bf16"),
    ("vllm ascend", "qwen2-tied", "best-static", "bf16 fp16"),
    ("vllm vllm-ascend", MOE, "best-static-moe", "bf16"),
]
CASES = [Case(*values) for row in TABLE for values in product(*map(str.split, row))]
