"""A stand-in OpenAI-compatible server, which says "Hello there" and remembers what it was asked."""

import asyncio
import json

from aiohttp import web

USAGE = {"prompt_tokens": 7, "completion_tokens": 2, "total_tokens": 9}


class FakeOpenAi:
    def __init__(self):
        self.requests = []
        self.usage = USAGE
        self.refusal = None
        """A status, headers and a message."""
        self.breaks = False
        self.gate = asyncio.Event()
        self.gate.set()

    @property
    def pool(self):
        return {"openai": {"url": self.url, "model": "theirs"}}

    async def start(self):
        app = web.Application()
        app.router.add_post("/v1/{path:.*}", self._answer)
        app.router.add_get("/v1/models", self._models)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    async def stop(self):
        await self._runner.cleanup()

    async def _models(self, _):
        return web.json_response({"data": [{"id": "theirs"}]})

    async def _answer(self, request):
        self.requests.append((body := await request.json(), request.headers))
        await self.gate.wait()
        if self.refusal:
            status, headers, message = self.refusal
            return web.json_response(
                {"error": {"message": message}}, status=status, headers=headers
            )
        usage = {"usage": self.usage} if self.usage else {}
        if request.path.endswith("embeddings"):
            return web.json_response({"data": [{"index": 0, "embedding": [0.5, 1]}]})
        if not body.get("stream"):
            choice = {"message": {"content": "Hello there"}, "finish_reason": "stop"}
            return web.json_response({"choices": [choice], "novelty": 1} | usage)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        events = [
            {"choices": [{"delta": {"content": text}}], "novelty": 1}
            for text in ("Hello", " there")
        ]
        if not self.breaks:
            events.append({"choices": [{"delta": {}, "finish_reason": "stop"}]})
            events += [{"choices": []} | usage] * bool(
                usage and body["stream_options"]["include_usage"]
            )
        for each in events:
            await response.write(f": ping\r\n\r\ndata:{json.dumps(each)}\r\n\r\n".encode())
        return response
