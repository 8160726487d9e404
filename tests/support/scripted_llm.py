"""A stand-in LLM that says what a test tells it to, and gives log probabilities."""

from headrace.core.contracts import logprobs, tokens
from headrace.core.requests import Logprob
from support.fake_triton import EchoLlm, Failure


def logprob_of(token):
    """FP32 holds it exactly."""
    return -(token % 64) / 8


def scored(token, top):
    likeliest = tuple((token + rank, logprob_of(token) - rank) for rank in range(top))
    return Logprob(logprob_of(token), likeliest)


class ScriptedLlm(EchoLlm):
    """`script` is its answer, or a function of the request that gives the rest of it.

    It fails once it has sent `breaks_at` tokens of an answer's first call.
    """

    def __init__(self, name, tokenizer, script="One two three four five six."):
        super().__init__(name)
        self.tokenizer, self.script = tokenizer, script
        self.breaks_at = None

    def without(self, *names):
        """As a model that does not declare these tensors."""
        for tensors in (self.config.input, self.config.output):
            for each in [each for each in tensors if each.name in names]:
                tensors.remove(each)
        return self

    def as_first_released(self):
        self.config.parameters["headrace_format"].string_value = "1"
        later = (tokens.OWN_INPUTS | tokens.OWN_OUTPUTS).keys() - {"return_error", "cache_salt"}
        return self.without(*later - {"error"}, "output_log_probs", "cum_log_probs")

    async def respond(self, call):
        asked = call.asked
        if callable(self.script):
            answer = self.tokenizer.encode(self.script(asked))
        else:
            answer = self.tokenizer.encode(self.script)[asked.answered_tokens :]
        answer = answer[: asked.max_tokens]
        for index, piece in enumerate([[each] for each in answer] if asked.stream else [answer]):
            if index == self.pause_at:
                await self.pause.wait()
            if index == self.breaks_at and not asked.answered_tokens:
                await self.pause.wait()
                raise Failure("INTERNAL", "CUDA error")
            outputs = tokens.write_tokens(piece)
            if asked.logprobs is not None:
                outputs += logprobs.write_answer([scored(x, asked.logprobs) for x in piece], 0)
            if asked.prompt_logprobs is not None and not index:
                rows = [scored(each, asked.prompt_logprobs) for each in asked.prompt[1:]]
                outputs += logprobs.write_prompt(logprobs.table_of(rows))
            yield outputs
