"""A stand-in for vLLM that really samples, from a made-up model, and can be given faults."""

import asyncio
import itertools
import json
import math
import random
from collections import Counter

from aiohttp import web

from headrace.core.addresses import OpenAiAddress
from headrace.scheduler.fleet.specs import ReplicaSpec

_WORDS = [f" {a}{b}{c}" for a, b, c in itertools.product("bdfgklmn", "aeiou", "prstv")]


class SamplingServer:
    """`faults` holds the settings that it ignores, and the names of its other faults."""

    def __init__(self, *faults, refuses=(), weights="sound", owner="vllm", adapters=()):
        self.faults = set(faults)
        self.refuses = refuses
        self.bodies = []
        self.active = self.most_active = self.steps = 0
        self._weights = weights
        self._owner = owner
        self._names = ["chat", *adapters]
        self._source = random.Random(0)

    @property
    def spec(self):
        return ReplicaSpec(self.url, OpenAiAddress(self.url))

    async def __aenter__(self):
        app = web.Application()
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_post("/v1/{path:.*}", self._answer)
        self._runner = web.AppRunner(app, shutdown_timeout=0.01, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _models(self, _):
        listed = [{"id": name, "owned_by": self._owner} for name in self._names]
        return web.json_response({"data": listed})

    async def _metrics(self, _):
        if "no metrics" in self.faults:
            raise web.HTTPNotFound
        active = 0 if "dead gauge" in self.faults else self.active + 5 * ("busy" in self.faults)
        page = f"vllm:num_requests_running {active}\nvllm:generation_tokens_total {self.steps}\n"
        return web.Response(text=page)

    async def _answer(self, request):
        self.bodies.append(body := await request.json())
        if "hangs" in self.faults:
            await asyncio.Event().wait()
        if "fails" in self.faults:
            return web.json_response({"error": {"message": "CUDA error"}}, status=500)
        if name := next((each for each in self.refuses if body.get(each)), None):
            return web.json_response({"error": {"message": f"{name} is not supported"}}, status=400)
        body = {name: value for name, value in body.items() if name not in self.faults}
        if "always samples" in self.faults and body["max_tokens"] == 1:
            body["temperature"] = 2
        self.active += 1
        self.most_active = max(self.most_active, self.active)
        try:
            return await (self._stream if body.get("stream") else self._whole)(request, body)
        except (asyncio.CancelledError, ConnectionResetError):
            self.active += "ignores cancels" in self.faults
            raise
        finally:
            self.active -= 1

    async def _whole(self, _, body):
        words = list(self._words(body))
        text, reason = "".join(words), "length" if len(words) == _limit(body) else "stop"
        if "response_format" in body:
            properties = body["response_format"]["json_schema"]["schema"]["properties"]
            text, reason = json.dumps({key: x["enum"][0] for key, x in properties.items()}), "stop"
        for stop in body.get("stop", ()):
            text = text.partition(stop)[0]
        said = {"message": {"content": text}} if "messages" in body else {"text": text}
        usage = {"prompt_tokens": 9, "completion_tokens": len(words)}
        return web.json_response({"choices": [said | {"finish_reason": reason}], "usage": usage})

    async def _stream(self, request, body):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        words, is_long = self._words(body), _limit(body) > 100
        if "buffers" in self.faults and not is_long:
            words = ["".join(words)]
        for word in words:
            text = word.strip() if "drops spaces" in self.faults else word
            await response.write(_event({"text": text}))
            await asyncio.sleep(0.02 if is_long else 0)
        await response.write(_event({"text": "", "finish_reason": "length"}) + b"data: [DONE]\n\n")
        return response

    def _words(self, body):
        """A chat's answer ends after two words."""
        source = random.Random(body["seed"]) if "seed" in body else self._source
        last, counts = body.get("prompt", ""), Counter()
        for index in range(_limit(body)):
            may_end = index >= max(2, body.get("min_tokens", 0)) and not body.get("ignore_eos")
            if "messages" in body and may_end:
                return
            model = random.Random(self._weights + last)
            logits = {word: 1 + model.random() for word in model.sample(_WORDS, 60)}
            if "drifts" in self.faults and index >= 5:
                logits = {word: each + self._source.random() for word, each in logits.items()}
            for word in counts.keys() & logits.keys():
                logits[word] /= body.get("repetition_penalty", 1)
                logits[word] -= body.get("presence_penalty", 0)
                logits[word] -= body.get("frequency_penalty", 0) * counts[word]
            counts[last := _draw(logits, body, source)] += 1
            self.steps += 1
            yield last


def _limit(body):
    return body.get("max_tokens", 16)


def _draw(logits, body, source):
    ranked = sorted(logits, key=logits.get, reverse=True)[: body.get("top_k")]
    if not body.get("temperature"):
        return ranked[0]
    sums = list(itertools.accumulate(math.exp(logits[x] / body["temperature"]) for x in ranked))
    kept = 1 + sum(each < body.get("top_p", 1) * sums[-1] for each in sums)
    return source.choices(ranked[:kept], cum_weights=sums[:kept])[0]


def _event(choice):
    return b"data: %b\n\n" % json.dumps({"choices": [choice]}).encode()
