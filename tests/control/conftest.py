import asyncio

import pytest

from support.fake_openai import FakeOpenAi
from support.fake_triton import EchoLlm, FakeTriton
from support.served import serving


@pytest.fixture
async def replicas():
    started = [await FakeTriton(EchoLlm("small")).start() for _ in range(2)]
    yield started
    for replica in started:
        await replica.stop()


@pytest.fixture
async def serve(tmp_path):
    """In a thread, since the stand-ins that it calls run on this loop."""
    managers = []

    async def serve(*arguments, **options):
        managers.append(serving(tmp_path, *arguments, **options))
        return await asyncio.to_thread(managers[-1].__enter__)

    yield serve
    for manager in managers:
        await asyncio.to_thread(manager.__exit__, None, None, None)


@pytest.fixture
async def vendor():
    started = await FakeOpenAi().start()
    yield started
    await started.stop()
