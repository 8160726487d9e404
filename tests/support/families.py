"""A tiny model of each family, with every feature that sets it apart turned on."""

import torch
import transformers

from support.tiny_models import VOCAB_SIZE, randomized, write_tiny_model

WINDOW = 11
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LONG_ROPE = {
    "type": "longrope",
    "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
    "long_factor": [1.5, 2.0, 3.0, 5.0, 8.0, 13.0],
}
GEMMA = {
    "head_dim": 32,
    "query_pre_attn_scalar": 12,
    "sliding_window": WINDOW,
    "sliding_window_pattern": 2,
    "rope_theta": 900.0,
    "rope_local_base_freq": 50.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GRANITE = {
    "attention_multiplier": 0.4,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
SETTINGS = {
    "Mistral": {"sliding_window": WINDOW, "head_dim": 32},
    "Ministral": {
        "sliding_window": WINDOW,
        "head_dim": 16,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "Mixtral": {"sliding_window": WINDOW, "num_local_experts": 3, "num_experts_per_tok": 2},
    "Qwen2": {
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "max_window_layers": 1,
        "rope_scaling": YARN,
    },
    "Qwen3Moe": {
        "num_experts": 5,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 48,
        "mlp_only_layers": [0],
        "head_dim": 32,
    },
    "Gemma3Text": GEMMA | {"final_logit_softcapping": 3.0},
    "Gemma3": GEMMA,
    "Phi3": {
        "sliding_window": WINDOW,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 24,
        "rope_scaling": LONG_ROPE,
        "pad_token_id": 0,
    },
    "Granite": GRANITE | {"mlp_bias": True, "attention_bias": True},
    "GraniteMoe": GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 2},
}


def write_family(folder, family, **changes):
    """It returns transformers' model. `Gemma3` is the multimodal one."""
    settings = SETTINGS.get(family, {}) | changes
    if family != "Gemma3":
        return write_tiny_model(folder, family, **settings)
    text = write_tiny_model(folder, "Gemma3Text", **settings).config
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 4, "patch_size": 2}
    vision = sizes | {"num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=VOCAB_SIZE
    )
    model = randomized(transformers.Gemma3ForConditionalGeneration(config))
    model.save_pretrained(folder)
    return model


@torch.inference_mode()
def greedy(model, prompt, count):
    """The answer and its logits. With no cache, since LongRoPE makes one stale."""
    tokens, logits = list(prompt), []
    for _ in range(count):
        logits.append(model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -1])
        tokens.append(int(logits[-1].argmax()))
    return tokens[len(prompt) :], torch.stack(logits)
