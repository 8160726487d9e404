"""Small random checkpoints, saved by transformers, which is also the reference for them."""

import torch
import transformers

from support.models import write_sentencepiece_model

VOCAB_SIZE = 300

LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def write_tiny_model(folder, family="Llama", *, max_shard_size="1GB", **settings):
    torch.manual_seed(0)
    sizes = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
    }
    config = getattr(transformers, f"{family}Config")(**sizes | settings)
    model = randomized(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return model


def randomized(model):
    """Biases start at zero and norms at one, which would hide their being left out."""
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.2)
    return model.eval()


def run(engine, *requests):
    sequences = [engine.add(request) for request in requests]
    while engine.busy:
        engine.step()
    return [sequence.output for sequence in sequences]


def write_tiny_llm(folder, **settings):
    """One that has a tokenizer too, and 16-bit weights."""
    folder.mkdir(exist_ok=True)
    write_sentencepiece_model(folder)
    write_tiny_model(folder, **settings).to(torch.bfloat16).save_pretrained(folder)
    return folder
