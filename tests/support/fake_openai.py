"""A stand-in OpenAI-compatible server, which says "Hello there" and remembers what it was asked."""

import asyncio
import json

from aiohttp import web

from headrace.core.addresses import OpenAiAddress
from headrace.scheduler.fleet.specs import ReplicaSpec

USAGE = {"prompt_tokens": 7, "completion_tokens": 2, "total_tokens": 9}


class FakeOpenAi:
    def __init__(self):
        self.requests = []
        self.usage = USAGE
        self.refusal = None
        """A status, headers and a message."""
        self.breaks = False
        self.reply = None
        """In place of the usual: a body, a list of events' data, or a function of the request that
        gives one of these, a response, or None."""
        self.models = 200, {"data": [{"id": "theirs"}]}
        self.listings = 0
        self.pages = {}
        """By path, those of metrics."""
        self.fetched = []
        self.pause = None
        """An event that a stream waits for after its first word."""
        self.cancelled = 0
        self.gate = asyncio.Event()
        self.gate.set()
        self.listing_gate = asyncio.Event()
        self.listing_gate.set()

    @property
    def pool(self):
        return {"openai": {"url": self.url, "model": "theirs"}}

    @property
    def spec(self):
        return ReplicaSpec(self.url, OpenAiAddress(self.url))

    async def start(self):
        app = web.Application(client_max_size=65 << 20)
        app.router.add_post("/v1/{path:.*}", self._answer)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/{path:.*}", self._page)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    async def stop(self):
        await self._runner.cleanup()

    def hang_up(self):
        for connection in self._runner.server.connections:
            connection.transport.abort()

    async def _models(self, _):
        self.listings += 1
        await self.listing_gate.wait()
        return web.json_response(self.models[1], status=self.models[0])

    async def _page(self, request):
        self.fetched.append(request.path)
        page = self.pages.get(request.path)
        return web.Response(text=page, status=404 if page is None else 200)

    async def _answer(self, request):
        self.requests.append((body := await request.json(), request.headers))
        try:
            await self.gate.wait()
            await self.before_answering(body)
            if self.refusal:
                status, headers, message = self.refusal
                return web.json_response(
                    {"error": {"message": message}}, status=status, headers=headers
                )
            reply = self.reply(body, request.headers) if callable(self.reply) else self.reply
            return await self._send(request, self._usual(request, body) if reply is None else reply)
        except (asyncio.CancelledError, ConnectionResetError):  # a write may notice it first
            self.cancelled += 1
            raise

    async def before_answering(self, body):
        """For a test to replace."""

    def _usual(self, request, body):
        usage = {"usage": self.usage} if self.usage else {}
        if request.path.endswith("embeddings"):
            count = 1 if isinstance(body["input"], str) else len(body["input"])
            return {"data": [{"index": at, "embedding": [0.5, 1]} for at in range(count)]} | usage
        if request.path.endswith("rerank"):
            return _reranked(body)
        if not body.get("stream"):
            choice = {"message": {"content": "Hello there"}, "finish_reason": "stop"}
            return {"choices": [choice], "novelty": 1} | usage
        events = [chunk(content=text) | {"novelty": 1} for text in ("Hello", " there")]
        if not self.breaks:
            events.append(chunk("stop"))
            if usage and body.get("stream_options", {}).get("include_usage"):
                events.append({"choices": []} | usage)
        return events

    async def _send(self, request, reply):
        if isinstance(reply, web.Response):
            return reply
        if not isinstance(reply, list):
            return web.Response(
                body=reply if isinstance(reply, bytes) else json.dumps(reply).encode()
            )
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for index, each in enumerate(reply):
            if index == 1 and self.pause:
                await self.pause.wait()
            data = each if isinstance(each, str) else json.dumps(each)
            await response.write(f": ping\r\n\r\ndata:{data}\r\n\r\n".encode())
            await asyncio.sleep(0.002)  # so that each is a read of its own
        return response


def chunk(finish_reason=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish_reason}]}


def _reranked(body):
    """In vLLM's shape. A document's score is how often it holds the query."""
    results = [
        {"index": at, "document": {"text": each}, "relevance_score": each.count(body["query"])}
        for at, each in enumerate(body["documents"])
    ]
    results.sort(key=lambda each: -each["relevance_score"])
    usage = {"total_tokens": 11 * len(results)}
    return {"id": "rerank-1", "usage": usage, "results": results[: body.get("top_n") or None]}
