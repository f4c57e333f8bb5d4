"""Two-layer random models, their calibration text, and their logits in transformers."""

import json

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 256
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "initializer_range": 0.06,
    "tie_word_embeddings": False,
    "transformers_version": "4.57.6",
}
EXPERTS = {"moe_intermediate_size": 96, "num_experts_per_tok": 2, "norm_topk_prob": True}
QWEN2 = COMMON | {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
MODELS = {
    "qwen2": QWEN2,
    "qwen2-tied": QWEN2 | {"tie_word_embeddings": True},
    "qwen3-moe": {
        **COMMON,
        **EXPERTS,
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "head_dim": 32,
        "num_experts": 4,
    },
    "deepseek-v3": {
        **COMMON,
        **EXPERTS,
        "model_type": "deepseek_v3",
        "architectures": ["DeepseekV3ForCausalLM"],
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "routed_scaling_factor": 1.0,
        "q_lora_rank": 64,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 16,
        "v_head_dim": 32,
    },
}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

_generator = torch.Generator().manual_seed(0)
CALIBRATION = torch.randint(VOCABULARY, (4, 64), generator=_generator)
PROMPT = torch.randint(VOCABULARY, (128,), generator=_generator)


def write_model(folder, name, dtype):
    config = MODELS[name] | {"torch_dtype": str(DTYPES[dtype]).removeprefix("torch.")}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=DTYPES[dtype])
    for key, tensor in model.state_dict().items():
        if tensor.ndim == 1:  # Ones and zeros would hide a lost norm or bias.
            tensor.normal_(1 if "norm" in key else 0, 0.2)
    model.save_pretrained(folder)
    # Spelt as in released models, which every version of transformers reads.
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)


def write_tokenizer(folder):
    """For msModelSlim, which takes only text. A token is its id in decimal."""
    tokenizer = Tokenizer(models.WordLevel({str(n): n for n in range(VOCABULARY)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_samples(path, samples):
    path.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in samples.tolist()))
    return path


def load_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def logits_of(model):
    return model(PROMPT[None], use_cache=False).logits[0]
