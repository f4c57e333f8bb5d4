"""Two-layer random models, their calibration text, and their logits in transformers."""

import json

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

from folders import edited_tensors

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
ROUTED = EXPERTS | {
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
    "rope_scaling": None,
}
LATENT = ROUTED | {
    "num_key_value_heads": 4,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "q_lora_rank": 64,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
}
V2_LITE = LATENT | {
    "q_lora_rank": None,
    "n_shared_experts": 2,
    "topk_method": "greedy",
    "scoring_func": "softmax",
    "norm_topk_prob": False,
}
ERNIE = {
    "moe_intermediate_size": 96,
    "moe_num_experts": 4,
    "moe_k": 2,
    "moe_num_shared_experts": 2,
    "moe_layer_start_index": 1,
    "moe_layer_end_index": 1,
    "moe_layer_interval": 1,
    "use_bias": False,
}
GLM = ROUTED | {"attention_bias": True, "head_dim": 32, "partial_rotary_factor": 0.5}
MIXTRAL = {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": None}
QWEN2_MOE = EXPERTS | {
    "num_experts": 4,
    "norm_topk_prob": False,
    "shared_expert_intermediate_size": 160,
}
PREDICTOR = {"num_nextn_predict_layers": 1}
TIED = {"tie_word_embeddings": True}


def config_of(model_type, architecture, settings):
    return COMMON | settings | {"model_type": model_type, "architectures": [architecture]}


MODELS = {
    "llama": config_of("llama", "LlamaForCausalLM", {}),
    "llama-tied": config_of("llama", "LlamaForCausalLM", TIED),
    "llama-biased": config_of("llama", "LlamaForCausalLM", {"attention_bias": True}),
    "mistral": config_of("mistral", "MistralForCausalLM", {"sliding_window": None}),
    "qwen2": config_of("qwen2", "Qwen2ForCausalLM", {}),
    "qwen2-tied": config_of("qwen2", "Qwen2ForCausalLM", TIED),
    "qwen3": config_of("qwen3", "Qwen3ForCausalLM", {"head_dim": 64}),
    "qwen3-moe": config_of(
        "qwen3_moe", "Qwen3MoeForCausalLM", EXPERTS | {"head_dim": 32, "num_experts": 4}
    ),
    "mixtral": config_of("mixtral", "MixtralForCausalLM", MIXTRAL),
    "qwen2-moe": config_of("qwen2_moe", "Qwen2MoeForCausalLM", QWEN2_MOE),
    "deepseek-v2": config_of("deepseek_v2", "DeepseekV2ForCausalLM", V2_LITE),
    "deepseek-v3": config_of("deepseek_v3", "DeepseekV3ForCausalLM", LATENT),
    "deepseek-v3-mtp": config_of("deepseek_v3", "DeepseekV3ForCausalLM", LATENT | PREDICTOR),
    "kimi-k2": config_of("kimi_k2", "DeepseekV3ForCausalLM", LATENT),
    "ernie": config_of("ernie4_5_moe", "Ernie4_5_MoeForCausalLM", ERNIE | TIED),
    "glm": config_of("glm4_moe", "Glm4MoeForCausalLM", GLM),
    "glm-mtp": config_of("glm4_moe", "Glm4MoeForCausalLM", GLM | PREDICTOR | {"use_qk_norm": True}),
}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

_generator = torch.Generator().manual_seed(0)
CALIBRATION = torch.randint(VOCABULARY, (4, 64), generator=_generator)
PROMPT = torch.randint(VOCABULARY, (128,), generator=_generator)


def transformers_config(config):
    """transformers knows Kimi-K2 only as DeepSeek-V3."""
    model_type = config["model_type"].replace("kimi_k2", "deepseek_v3")
    return AutoConfig.for_model(**config | {"model_type": model_type})


def write_model(folder, name, dtype):
    config = MODELS[name] | {"torch_dtype": str(DTYPES[dtype]).removeprefix("torch.")}
    torch.manual_seed(0)
    # A prediction layer is one more layer, and a few tensors that transformers does not know.
    depth = config["num_hidden_layers"] + config.get("num_nextn_predict_layers", 0)
    deeper = transformers_config(config | {"num_hidden_layers": depth})
    model = AutoModelForCausalLM.from_config(deeper, dtype=DTYPES[dtype])
    for key, tensor in model.state_dict().items():
        if tensor.ndim == 1 or key.endswith(
            "_bias"
        ):  # Ones and zeros would hide a lost norm or bias.
            tensor.normal_(1 if "norm" in key else 0, 0.2)
    model.save_pretrained(folder)
    for number in range(config["num_hidden_layers"], depth):
        complete_predictor(folder, f"model.layers.{number}")
    # Spelt as in released models, which every version of transformers reads.
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)


def complete_predictor(folder, layer):
    with edited_tensors(folder) as tensors:
        embedding = tensors["model.embed_tokens.weight"]
        width = embedding.shape[1]
        for norm in ("enorm", "hnorm", "shared_head.norm"):
            tensors[f"{layer}.{norm}.weight"] = embedding.new_empty(width).normal_(1, 0.2)
        tensors[f"{layer}.eh_proj.weight"] = embedding.new_empty(width, 2 * width).normal_(0, 0.06)
        tensors[f"{layer}.embed_tokens.weight"] = embedding.clone()
        tensors[f"{layer}.shared_head.head.weight"] = tensors["lm_head.weight"].clone()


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


def load_model(folder, **settings):
    config = transformers_config(json.loads((folder / "config.json").read_text()) | settings)
    return AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32)


@torch.no_grad()
def logits_of(model):
    return model(PROMPT[None], use_cache=False).logits[0]
