"""The two samplers, over a model that gives the next number a logit of 10, and one rival 5.

After 252 it goes back to 250, so that an answer can repeat itself. The rival is ten further on.
"""

import math
import random
from collections import Counter

VOCAB_SIZE = 300
_shared_source = random.Random(42)


def logits_after(token, parameters):
    best = 250 if token == 252 else token + 1
    logits = {best % VOCAB_SIZE: 10.0, (best + 10) % VOCAB_SIZE: 5.0}
    if (bias := parameters.embedding_bias) is None:
        return logits
    if tuple(bias.shape) != (VOCAB_SIZE,):
        raise RuntimeError("The embedding bias shape is not as expected.")
    return {token: logit + float(bias[token]) for token, logit in logits.items()}


def draw(logits, parameters, source, min_p=None):
    """A token and its log probability, which is of the logits as the sampler has changed them."""
    weights = {token: math.exp(each - max(logits.values())) for token, each in logits.items()}
    weights = {token: each for token, each in weights.items() if each >= (min_p or 0)}
    if parameters.top_k == 1:
        token = max(weights, key=weights.get)
    else:
        (token,) = source.choices(list(weights), list(weights.values()))
    return token, math.log(weights[token] / sum(weights.values()))


def torch_sampler(prompt, parameters):
    """No penalties, bans, seeds or min_p, and a minimum length that counts the prompt."""

    def choose(answer):
        tokens, temperature = prompt + answer, parameters.temperature or 1
        logits = {x: each / temperature for x, each in logits_after(tokens[-1], parameters).items()}
        if len(tokens) < (parameters.min_tokens or 0):
            logits.pop(parameters.end_id % VOCAB_SIZE, None)
        return draw(logits, parameters, _shared_source)

    return choose


def cpp_sampler(prompt, parameters):
    """As penaltyKernels.cu: the temperature first, and then penalties that count the prompt."""
    source = random.Random(parameters.seed or 0)

    def choose(answer):
        tokens, logits = prompt + answer, {}
        counts = Counter(tokens[min(parameters.prompt_ignore_length or 0, len(prompt)) :])
        for token, logit in logits_after(tokens[-1], parameters).items():
            logit /= (parameters.temperature or 1) + 1e-6
            if token in tokens:
                logit /= parameters.repetition_penalty or 1
            if counts[token]:
                logit -= parameters.presence_penalty or 0
                logit -= (parameters.frequency_penalty or 0) * counts[token]
            if token not in (parameters.bad_token_ids or ()):
                logits[token] = logit
        if len(answer) < (parameters.min_tokens or 0):
            logits.pop(parameters.end_id % VOCAB_SIZE, None)
        return draw(logits, parameters, source, parameters.min_p)

    return choose


KINDS = {"auto": torch_sampler, "TorchSampler": torch_sampler, "TRTLLMSampler": cpp_sampler}
