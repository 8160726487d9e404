"""Random adapters, saved by PEFT, which is also the reference for them."""

import peft
import torch
import transformers


def write_adapter(folder, base, *, seed=1, **settings):
    """For the checkpoint in `base`. Gives that with the adapter, as PEFT loads it again."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 4} | settings)
    model = peft.get_peft_model(_load(base), config)
    for parameter in model.parameters():
        if parameter.requires_grad:  # B starts at zero, and DoRA's lengths as the base's
            parameter.data += torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder)
    return peft.PeftModel.from_pretrained(_load(base), folder).eval()


def greedy(model, prompt, count):
    tokens = list(prompt)
    with torch.inference_mode():
        for _ in range(count):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def _load(base):
    return transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
