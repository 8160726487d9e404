"""A text request, to a Triton model that takes token ids or text, or to an OpenAI server."""

from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from headrace.core.errors import Code, RequestError
from headrace.core.intents import Route, chat_messages
from headrace.core.requests import TextEvent, TextRequest, TokenRequest
from headrace.core.text.codec import TextCodec
from headrace.core.text.completion import DEFAULT_MAX_TOKENS, Completion
from headrace.scheduler.fleet.replica import HostedModel
from headrace.scheduler.pipeline.caller import Caller
from headrace.scheduler.pipeline.operation import Operation, Reader
from headrace.scheduler.pipeline.operations import tenancy
from headrace.scheduler.pipeline.operations.encoding import classify
from headrace.scheduler.pipeline.operations.openai_prompts import PromptSize, measure
from headrace.scheduler.pipeline.operations.pool_prompts import PoolPrompts
from headrace.scheduler.pipeline.operations.text_readers import (
    OpenAiTextReader,
    TokenReader,
    TritonTextReader,
)
from headrace.scheduler.pipeline.operations.tokenizing import INLINE_CHARS, off_the_loop
from headrace.scheduler.pipeline.serve import Pipeline
from headrace.scheduler.policy import needs
from headrace.scheduler.policy.jobs import Job, prefix_hashes, prefix_salt
from headrace.scheduler.upstreams.calls import Sink
from headrace.scheduler.upstreams.openai.calls import OpenAiCall
from headrace.scheduler.upstreams.openai.replies import Json
from headrace.scheduler.upstreams.openai.requests import OpenAiRequest, as_asked, translated
from headrace.scheduler.upstreams.triton.calls import TokenCall
from headrace.scheduler.upstreams.triton.text_calls import TextCall

_MESSAGE_CHARS = 100  # that take as long as rendering a message does


class TextOperation(Operation[TextEvent]):
    _prompts: PoolPrompts | None = None
    """Only for a model whose replicas do not all read text alike."""
    _adapter_weights = needs.NOTHING
    """Of the last replica that was asked. Another may hold other weights under the same name."""

    def __init__(
        self,
        pipeline: Pipeline,
        caller: Caller,
        route: Route | None,
        request: TextRequest,
        original: OpenAiRequest | None = None,
    ) -> None:
        """With no `route`, the classifier chooses. `original` is what an OpenAI client sent."""
        self.route = route or pipeline.catalog.route_intent(None)
        self.chars = request.chars
        self._classifies = route is None
        self._pipeline = pipeline
        self._caller = caller
        self._request = request
        self._original = original
        self._completion: Completion | None = None
        """None for a model that has no tokenizer here, or has none yet."""
        self._has_used_completion = False
        self._broken: TokenReader | None = None

    def prepare(self) -> Coroutine[Any, Any, None] | None:
        if self._classifies or self._is_long():
            return self._prepare_slowly()
        self._describe(self._tokenize())
        return None

    def start(self, host: HostedModel, sink: Sink) -> Reader[TextEvent]:
        if host.speaks_openai:
            return self._start_openai(host, sink)
        reading = self._pipeline.fleet.directory.texts.reading(self.model, host)
        completion, made = self._completion_to_feed(reading.codec)
        asked = _rest_of(completion.token_request, made)
        if self.adapter:
            asked = replace(asked, adapter=self.adapter)
            self._adapter_weights = host.adapters[self.adapter]
        asked = host.sampler.fit(asked, has_own_seed=self._request.has_own_seed)
        if (engine := host.engine) is None:
            return self._start_text_model(host, completion, asked, sink)
        if reading.hides_cuts:
            asked = completion.showing_its_end(asked)
        if not engine.streams:
            asked = replace(asked, stream=False)
        if self._caller.salt and engine.takes_salt:
            asked = replace(asked, cache_salt=self._caller.salt)
        channel, limit = host.triton.channel, completion.codec.id_limit
        deadline_s, version = self._caller.deadline_s, host.engine_version
        call = TokenCall(channel, engine.name, asked, deadline_s, sink, limit, version)
        return TokenReader(call, completion, self._broken)

    def resume(self, broken: Reader[TextEvent], job: Job) -> Job | None:
        """Only the same weights go on with an answer: no one model would have given a mixed one.

        An engine would take the tokens so far for prompt, which some settings treat apart.
        """
        if not isinstance(broken, TokenReader):
            return None
        asked = broken.completion.token_request
        has_penalty = asked.sampling.presence_penalty or asked.sampling.frequency_penalty
        if has_penalty or any(len(each) > 1 for each in asked.banned_sequences):
            return None
        self._broken, prompt = broken, asked.prompt + broken.tokens
        return replace(
            job,
            prompt_tokens=len(prompt),
            prefix=prefix_hashes(prompt, self._salt),
            max_tokens=asked.max_tokens,
            needs=job.needs
            | needs.TOKEN_IDS
            | self._adapter_weights
            | (self.origin.weights if self.origin else needs.NOTHING),
            sizes=None,
        )

    def asked(self) -> str:
        return self._request.text

    def copy_for(self, caller: Caller) -> "TextOperation":
        return TextOperation(self._pipeline, caller, self.route, self._request, self._original)

    @property
    def _salt(self) -> str:
        return prefix_salt(self._caller.salt, self.route.adapter)

    def _is_long(self) -> bool:
        request = self._request
        more = sum(map(len, request.bad_words)) + _MESSAGE_CHARS * len(request.messages)
        return self.chars + more > INLINE_CHARS

    async def _prepare_slowly(self) -> None:
        if self._classifies:
            intent = await classify(self._pipeline, self._caller, self._request.text)
            self.route = self._pipeline.catalog.route_intent(intent)
        if self._is_long():
            self._describe(await off_the_loop(self._tokenize, self.chars))
        else:
            self._describe(self._tokenize())

    def _tokenize(self) -> Completion | PromptSize:
        """Only a size, for a model that has no tokenizer to serve with here, or has none yet."""
        pipeline, route, request = self._pipeline, self.route, self._request
        if route.model in pipeline.catalog.mixed:
            self._prompts = PoolPrompts(pipeline, self._caller, route, request, self._needs())
            return self._prompts.likeliest
        if codec := pipeline.catalog.codec(route.model):
            return Completion(codec, request, route.intent)
        messages = chat_messages(request, route.intent)
        body: Json = {"messages": messages} if messages else {"prompt": request.text}
        return measure(body, self.chars, pipeline.catalog.counter(route.model), self._salt)

    def _needs(self) -> needs.Needs:
        """What no vendor can honour must not be sent to one while a pool of ours could answer."""
        end_id = self._request.end_id
        if end_id is None:
            return needs.WORDS_AND_ENDS if self._request.bad_words else needs.TEXT
        if end_id < 0:
            return needs.WORDS_AND_ENDS
        return needs.WORDS_AND_ENDS | self._pipeline.catalog.needs_of_ids(self.route.model)

    def _describe(self, prompt: Completion | PromptSize) -> None:
        route, request, caller = self.route, self._request, self._caller
        limit = request.max_tokens or (route.intent and route.intent.max_tokens)
        if isinstance(prompt, Completion):
            self._completion, asked = prompt, prompt.token_request
            wanted = prompts.needs if (prompts := self._prompts) else self._needs()
            job = caller.job(len(asked.prompt), wanted, streams=asked.stream)
            job.sizes = prompts.sizes if prompts else None
            job.max_tokens, job.prefix = asked.max_tokens, prefix_hashes(asked.prompt, self._salt)
        else:
            wanted = needs.TEXT if self._pipeline.catalog.is_openai(route.model) else self._needs()
            job = caller.job(prompt.tokens, wanted, streams=request.stream)
            job.max_tokens, job.prefix = limit or job.max_tokens, prompt.prefix
        job.objectives = self._pipeline.config.objectives(route.model, route.intent)
        if route.intent and route.intent_name:
            job.kind, job.priority = route.intent_name, caller.priority or route.intent.priority
        if route.adapter:
            self.adapter = route.adapter
            job.needs |= needs.adapter(route.adapter)
            job.kind = route.intent_name or route.adapter
        self.model, self.intent, self.job = route.model, route.intent_name, job
        self.open_ended_answers = int(not limit and job.max_tokens > DEFAULT_MAX_TOKENS)
        self.expected_tokens = job.prompt_tokens + (
            0 if self.open_ended_answers else job.max_tokens
        )

    def _completion_to_feed(self, codec: TextCodec | None) -> tuple[Completion, list[int]]:
        """With the tokens that it has had. A reload or a build may have brought another codec."""
        broken = self._broken
        if broken and codec and codec.is_like(broken.completion.codec):
            return broken.completion, broken.tokens
        if broken or codec is None:
            raise RequestError(Code.UNAVAILABLE, f"{self.model} changed while it was answering")
        known = self._prompts.completions.get(codec) if self._prompts else self._completion
        if known is None or not (known.codec is codec or known.codec.can_stand_for(codec)):
            known = self._completion = Completion(codec, self._request, self.route.intent)
        elif self._has_used_completion:
            known = known.afresh()
        self._has_used_completion = True
        return known, []

    def _start_text_model(
        self, host: HostedModel, completion: Completion, asked: TokenRequest, sink: Sink
    ) -> TritonTextReader:
        request, model = self._request, host.text_model
        assert model, "a request's needs see to this"
        prompt = request.text
        if messages := chat_messages(request, self.route.intent):
            prompt = completion.codec.chat_text(messages, with_opening=not host.adds_opening_token)
        inputs, deadline_s = model.write(prompt, request, asked), self._caller.deadline_s
        call = TextCall(host.triton.channel, host.name, model, inputs, deadline_s, sink)
        return TritonTextReader(call, request, completion)

    def _start_openai(self, host: HostedModel, sink: Sink) -> OpenAiTextReader:
        request, intent = self._request, self.route.intent
        if self._original:
            asked = as_asked(self._original, request, intent)
        else:
            asked = translated(request, intent)
        body = tenancy.openai_body(asked.body, self._caller) | {"model": self.adapter or host.name}
        call = OpenAiCall(host.openai, asked.path, body, sink)
        return OpenAiTextReader(call, request, self.job.prompt_tokens)


def _rest_of(asked: TokenRequest, made: list[int]) -> TokenRequest:
    if not made:
        return asked
    return replace(
        asked,
        prompt=asked.prompt + made,
        max_tokens=asked.max_tokens - len(made),
        min_tokens=max(0, asked.min_tokens - len(made)),
        # The same seed would repeat the draws that began the answer.
        sampling=replace(asked.sampling, seed=(asked.sampling.seed + len(made)) % 2**64),
    )
