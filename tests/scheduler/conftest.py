import io
import json
import time
from contextlib import AsyncExitStack

import aiohttp
import openai
import pytest

from headrace.core.config.schema import Config
from headrace.scheduler.access.gate import load_keys
from headrace.scheduler.access.keys import Key, KeyFile, digest
from headrace.scheduler.app.gateway import GatewayProcess, run_gateway
from headrace.scheduler.fleet.fleet import Fleet
from headrace.scheduler.fleet.specs import configured_replicas
from headrace.scheduler.pipeline.codecs import Codecs
from headrace.scheduler.pipeline.serve import Setup
from support.client import Client, fetch, metric
from support.fake_openai import FakeOpenAi
from support.fake_triton import FakeTriton
from support.models import SMALL
from support.scripted_llm import ScriptedLlm


class Gateway:
    def __init__(self, process: GatewayProcess, client, cleanup):
        self._cleanup = cleanup
        self.process, self.client = process, client
        self.endpoints, self.meter = process.endpoints, process.meter
        self.fleet, self.placement = process.pipeline.fleet, process.pipeline.placement

    def ledger(self):
        """The rows since this was last asked."""
        self.meter.seal(time.time())
        return self.meter.batches[-1].usage

    @property
    def leases(self):
        return sum(replica.load.requests for replica in self.fleet.replicas.values())

    def openai(self, key="none"):
        """One that is left open closes itself in a later test, and logs an error there."""
        client = openai.AsyncOpenAI(
            base_url=f"http://{self.endpoints.http}/v1", api_key=key, max_retries=0
        )
        self._cleanup.push_async_callback(client.close)
        return client

    async def post(self, path, body, **headers):
        """The status, the headers and the text of the reply."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        url = f"http://{self.endpoints.http}{path}"
        async with (
            aiohttp.ClientSession() as session,
            session.post(url, data=io.BytesIO(data), headers=headers) as reply,
        ):
            return reply.status, reply.headers, await reply.text()

    async def refusal(self, path, body, **headers):
        """The error of a request that must get the status 400."""
        status, _, text = await self.post(path, body, **headers)
        assert status == 400, text
        return json.loads(text)["error"]

    async def status(self):
        return (await fetch(self.endpoints.http, "/status"))[1]

    async def metric(self, name, **labels):
        return await metric(self.endpoints.metrics, name, **labels)


class Rig:
    """Starts replicas and gateways, and stops them when the test ends."""

    def __init__(self, cleanup, codec, transport):
        self._cleanup = cleanup
        self._codec = codec
        self._transport = transport

    async def replica(self, *models):
        replica = await FakeTriton(*models).start()
        self._cleanup.push_async_callback(replica.stop)
        return replica

    def llm(self, *script):
        return ScriptedLlm("m", self._codec.tokenizer, *script)

    async def vendor(self):
        vendor = await FakeOpenAi().start()
        self._cleanup.push_async_callback(vendor.stop)
        return vendor

    def setup(self, *, gateway=None, **sections):
        config = self._config(gateway, **sections)
        texts = {name: self._codec for name, llm in config.models.items() if not llm.is_openai}
        return Setup(config, Codecs(texts))

    async def configured(self, **sections):
        setup = self.setup(**sections)
        return await self._start(setup.config, setup.codecs, configured_replicas(setup.config))

    def loaded_setup(self, *, gateway=None, **sections):
        """With the tokenizers that the config names."""
        return Setup(config := self._config(gateway, **sections), Codecs.load(config))

    async def loaded(self, **sections):
        setup = self.loaded_setup(**sections)
        return await self._start(setup.config, setup.codecs, configured_replicas(setup.config))

    async def serve(self, replicas, *, gateway=None, **sections):
        """A config whose LLMs are all those that the replicas hold."""
        models = {}
        for replica in replicas:
            for name in replica.models.keys() - {"classifier"}:
                model = models.setdefault(name, {"source": SMALL, "pools": {"p": {"triton": []}}})
                model["pools"]["p"]["triton"].append(replica.option)
        return await self.configured(gateway=gateway, models=models, **sections)

    async def front(self, replicas, *, tokenizer=False, **gateway):
        """As `serve --triton` does."""
        specs = [each.spec for each in replicas]
        codecs = Codecs(for_any_model=self._codec if tokenizer else None)
        return await self._start(self._config(gateway), codecs, specs)

    def _config(self, gateway, **sections):
        ports = {"http_port": 0, "grpc_port": 0, "metrics_port": 0, "scrape_interval_s": 0.02}
        ports["transport"] = self._transport
        return Config.model_validate({"gateway": ports | (gateway or {}), **sections})

    async def _start(self, config, codecs, specs):
        fleet = await self._cleanup.enter_async_context(Fleet(config))
        await fleet.add(*specs)
        running = run_gateway(Setup(config, codecs), load_keys(config), fleet, _reload_nothing)
        process = await self._cleanup.enter_async_context(running)
        client = Client(process.endpoints.grpc)
        self._cleanup.push_async_callback(client.channel.close)
        return Gateway(process, client, self._cleanup)


@pytest.fixture
def keys(tmp_path):
    """Writes keys whose secrets are their names, and gives the gateway's settings for them."""

    def write(**named):
        found = {
            name: Key(sha256=digest(name), **{"tenant": name} | key) for name, key in named.items()
        }
        KeyFile(keys=found).write(tmp_path / "keys.json")
        return {"keys_file": str(tmp_path / "keys.json"), "share_prefix_cache": True}

    return write


async def _reload_nothing():
    """Reloads of the whole command are in tests/control."""


@pytest.fixture
async def rig(small_codec, pytestconfig):
    async with AsyncExitStack() as cleanup:
        yield Rig(cleanup, small_codec, pytestconfig.getoption("transport"))
