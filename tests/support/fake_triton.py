"""A stand-in Triton server on real sockets, whose models a test can hold up and watch."""

import asyncio
import itertools
from dataclasses import dataclass

import grpc
from aiohttp import web
from tritonclient.grpc import service_pb2

from headrace.core.addresses import ReplicaAddress
from headrace.core.contracts import encoders, rerankers, tokens
from headrace.core.contracts.model_config import declare
from headrace.core.contracts.tensors import Inputs, Tensor, TensorSpec
from headrace.core.text.tokenizer import Tokenizer
from headrace.scheduler.fleet.specs import ReplicaSpec
from headrace.scheduler.upstreams.triton import wire


class Failure(Exception):
    """Raised by a model. As in Triton, a stream carries its words but not its code."""

    def __init__(self, code, message="it failed"):
        super().__init__(message)
        self.code = grpc.StatusCode[code]


@dataclass
class Call:
    raw: bytes
    request: object
    remaining_s: float | None
    headers: dict
    responses: int = 0
    open: bool = True
    cancelled: bool = False

    @property
    def asked(self):
        inputs = wire.read_inputs(self.request, max_values=1 << 20)
        return tokens.read_request(Inputs(inputs, tokens.INPUTS))


class Model:
    """Answers with its inputs as outputs. While `gate` is closed it answers nothing."""

    def __init__(self, name, *, streams=False, **parameters):
        spec = TensorSpec("x", "FP32", (-1,))
        self.config = declare(name, [spec], [spec], streams=streams)
        for key, value in parameters.items():
            self.config.parameters[key].string_value = value
        self.gate = asyncio.Event()
        self.gate.set()
        self.failure = None
        self.garbage = None
        """Bytes to send in place of each response."""

    async def respond(self, call):
        yield wire.read_inputs(call.request)


class EchoLlm(Model):
    """Answers with its prompt. It waits at `pause` before token `pause_at`."""

    def __init__(self, name):
        super().__init__(name)
        self.config = declare(name, tokens.INPUTS.values(), tokens.OUTPUTS.values(), streams=True)
        self.pause_at = None
        self.pause = asyncio.Event()

    def answer(self, prompt):
        return prompt

    async def respond(self, call):
        asked = call.asked
        answer = self.answer(asked.prompt)[: asked.max_tokens]
        if not asked.stream:
            yield tokens.write_tokens(answer)
            return
        for index, token in enumerate(answer):
            if index == self.pause_at:
                await self.pause.wait()
                if self.failure:
                    raise self.failure
            yield tokens.write_tokens([token])


class CountingLlm(EchoLlm):
    """Its answer depends on all that came before, so that a resume can be checked."""

    def answer(self, prompt):
        return [1000 + 7 * (len(prompt) + index) for index in range(12)]


class ReadingLlm(EchoLlm):
    """Reads and writes with the tokenizer in `folder`, so another's ids give a wrong answer."""

    def __init__(self, name, folder):
        super().__init__(name)
        self._tokenizer = Tokenizer(folder)

    @staticmethod
    def right_answer(text):
        return f" {text.strip()} has {text.count('o')} of o"

    def answer(self, prompt):
        return self._tokenizer.encode(self.right_answer(self._tokenizer.decode(prompt)).strip())


class StockLlm(EchoLlm):
    """NVIDIA's `tensorrt_llm`: it says its prompt and then its end token, over and over.

    As there, the answer is shortened in silence to fit the engine (`LlmRequest::validate`), and it
    keeps a stop sequence but not its `end_id` (stopCriteriaKernels.cu).
    """

    def __init__(self, name, *, end_token, max_sequence_tokens):
        super().__init__(name)
        self.config.backend = "tensorrtllm"
        self._end_token = end_token
        self._max_sequence_tokens = max_sequence_tokens

    async def respond(self, call):
        asked, answer = call.asked, []
        room = min(asked.max_tokens, self._max_sequence_tokens - len(asked.prompt))
        for token in itertools.islice(itertools.cycle([*asked.prompt, self._end_token]), room):
            if token == asked.end_id:
                break
            answer.append(token)
            if (token,) in asked.stop_sequences:
                break
        for piece in [[token] for token in answer] if asked.stream else [answer]:
            yield tokens.write_tokens(piece)


class Embedder(Model):
    """A text's embedding is its length, and 1."""

    def __init__(self, name):
        super().__init__(name)
        self.config = declare(name, encoders.INPUTS.values(), [encoders.EMBEDDING])

    async def respond(self, call):
        texts = encoders.read_texts(wire.read_inputs(call.request))
        values = [value for text in texts for value in (len(text), 1)]
        yield [Tensor("embedding", "FP32", (len(texts), 2), values)]


class CountingEmbedder(Model):
    """Unlike the first release's, it takes options and counts tokens: one for each character."""

    def __init__(self, name):
        super().__init__(name)
        inputs, outputs = encoders.EMBEDDER_INPUTS.values(), encoders.EMBEDDER_OUTPUTS.values()
        self.config = declare(name, inputs, outputs, max_batch_size=encoders.MAX_BATCH_SIZE)
        self.options = []

    async def respond(self, call):
        texts, options = encoders.read_embedding(wire.read_inputs(call.request))
        self.options.append(options)
        shape = len(texts), options.dimensions or 2
        yield [
            Tensor("embedding", "FP32", shape, [1.0] * shape[0] * shape[1]),
            Tensor("num_input_tokens", "INT32", (len(texts), 1), list(map(len, texts))),
        ]


class Reranker(Model):
    """A document's score is how often it holds the query, and each character is a token."""

    def __init__(self, name):
        super().__init__(name)
        self.config = declare(name, rerankers.INPUTS.values(), rerankers.OUTPUTS.values())
        self.asked = []

    def score(self, query, document):
        return float(document.count(query))

    async def respond(self, call):
        self.asked.append(asked := rerankers.read_request(wire.read_inputs(call.request)))
        scores = [self.score(asked.query, each) for each in asked.documents]
        tokens = sum(len(asked.query + each) for each in asked.documents)
        yield rerankers.write_ranking(asked, scores, tokens)


class Classifier(Model):
    """Takes a text's first word for its intent."""

    def __init__(self):
        super().__init__("classifier")

    async def respond(self, call):
        texts = encoders.read_texts(wire.read_inputs(call.request))
        intents = [text.split()[0].encode() for text in texts]
        yield [Tensor("intent", "BYTES", (len(texts), 1), intents)]


class FakeTriton:
    def __init__(self, *models, host="127.0.0.1", ports=(0, 0)):
        self.models = {model.config.name: model for model in models}
        self.versions = ["1"]
        self.calls = []
        self.metrics_page = None
        self.scrapes = 0
        self.credentials = None
        self._host = host
        self._grpc_port, self._metrics_port = ports
        self._server = None

    @property
    def address(self):
        return ReplicaAddress(
            f"{self._host}:{self._grpc_port}", f"{self._host}:{self._metrics_port}"
        )

    @property
    def spec(self):
        return ReplicaSpec(self.address.grpc, self.address)

    @property
    def option(self):
        return f"{self.address.grpc},metrics={self._metrics_port}"

    @property
    def open_calls(self):
        return [call for call in self.calls if call.open]

    def report(self, model, active, used_blocks=0, max_requests=256):
        self.metrics_page = "\n".join(
            f'nv_trt_llm_{family}_metrics{{model="{model}",{label}="{kind}",version="1"}} {value}'
            for family, label, kind, value in (
                ("request", "request_type", "active", active),
                ("request", "request_type", "max", max_requests),
                ("kv_cache_block", "kv_cache_block_type", "used", used_blocks),
                ("kv_cache_block", "kv_cache_block_type", "max", 100),
            )
        )

    async def start(self):
        """A second start takes the same ports."""
        self._server = grpc.aio.server(options=[("grpc.max_receive_message_length", -1)])
        handlers = {
            "ModelInfer": grpc.unary_unary_rpc_method_handler(self._infer),
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._stream),
            **{
                name: grpc.unary_unary_rpc_method_handler(
                    handler,
                    getattr(service_pb2, f"{name}Request").FromString,
                    getattr(service_pb2, f"{name}Response").SerializeToString,
                )
                for name, handler in (
                    ("RepositoryIndex", self._index),
                    ("ModelConfig", self._config),
                    ("ModelMetadata", self._metadata),
                    ("ModelStatistics", self._statistics),
                )
            },
        }
        service = grpc.method_handlers_generic_handler(wire.SERVICE, handlers)
        self._server.add_generic_rpc_handlers([service])
        address = self.address.grpc
        if self.credentials:
            self._grpc_port = self._server.add_secure_port(address, self.credentials)
        else:
            self._grpc_port = self._server.add_insecure_port(address)
        await self._server.start()
        app = web.Application()
        app.router.add_get("/metrics", self._metrics)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, self._host, self._metrics_port).start()
        self._metrics_port = self._runner.addresses[0][1]
        return self

    async def stop(self):
        if server := self._server:
            self._server = None
            await server.stop(None)
            await self._runner.cleanup()

    async def _metrics(self, _):
        self.scrapes += 1
        if self.metrics_page is None:
            raise web.HTTPNotFound
        return web.Response(text=self.metrics_page + "\n")

    async def _index(self, *_):
        index = service_pb2.RepositoryIndexResponse()
        for name in self.models:
            for version in self.versions:
                index.models.add(name=name, version=version, state="READY")
        return index

    async def _config(self, request, _):
        return service_pb2.ModelConfigResponse(config=self.models[request.name].config)

    async def _metadata(self, request, _):
        return service_pb2.ModelMetadataResponse(name=request.name, platform="fake")

    async def _statistics(self, request, _):
        count = sum(call.request.model_name == request.name for call in self.calls)
        statistics = service_pb2.ModelStatistics(version="1", inference_count=count)
        return service_pb2.ModelStatisticsResponse(model_stats=[statistics])

    async def _infer(self, raw, context):
        try:
            (response,) = [each async for each in self._responses(raw, context)]
        except Failure as failure:
            await context.abort(failure.code, str(failure))
        return self.models[response.model_name].garbage or response.SerializeToString()

    async def _stream(self, messages, context):
        """A stream's requests run at once."""
        turn = asyncio.Lock()
        async with asyncio.TaskGroup() as answers:
            async for raw in messages:
                answers.create_task(self._answer_on_stream(raw, context, turn))

    async def _answer_on_stream(self, raw, context, turn):
        request = service_pb2.ModelInferRequest.FromString(raw)
        model = self.models[request.model_name]
        is_decoupled = model.config.model_transaction_policy.decoupled
        bare = service_pb2.ModelInferResponse(model_name=request.model_name, id=request.id)

        async def write(response, *, final, error=""):
            message = service_pb2.ModelStreamInferResponse(
                infer_response=response, error_message=error
            )
            message.infer_response.parameters[wire.FINAL_RESPONSE].bool_param = final
            async with turn:
                try:
                    await context.write(model.garbage or message.SerializeToString())
                except grpc.aio.InternalError:  # a write may notice the client's leaving first
                    raise asyncio.CancelledError from None

        responses = self._responses(raw, context)
        try:
            async for response in responses:
                await write(response, final=not is_decoupled)
        except Failure as failure:
            await write(bare, final=True, error=str(failure))
        except BaseException as error:
            await responses.athrow(error)
            raise
        else:
            if is_decoupled and wire.flag(request, wire.WANTS_EMPTY_FINAL):
                await write(bare, final=True)

    async def _responses(self, raw, context):
        request = service_pb2.ModelInferRequest.FromString(raw)
        call = Call(raw, request, context.time_remaining(), dict(context.invocation_metadata()))
        self.calls.append(call)
        model = self.models[request.model_name]
        try:
            await model.gate.wait()
            if model.failure:
                raise model.failure
            async for outputs in model.respond(call):
                response = service_pb2.ModelInferResponse(
                    model_name=request.model_name, id=request.id
                )
                wire.write_outputs(response, outputs)
                call.responses += 1
                yield response
        except asyncio.CancelledError:
            call.cancelled = True
            raise
        finally:
            call.open = False
