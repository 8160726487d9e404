"""One client's ModelStreamInfer call, on which many requests run at once."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing

from tritonclient.grpc import service_pb2

from headrace.core.config.schema import GatewaySettings
from headrace.core.errors import Code, RequestError
from headrace.scheduler import wire
from headrace.scheduler.caller import Caller
from headrace.scheduler.frontends.inference import Inference, error_response

logger = logging.getLogger(__name__)

_UNSENT_RESPONSES = 16


class ClientStream:
    """Each request is a task that queues its responses, and one writer sends them.

    Memory is bounded by back-pressure. When the client stops reading the queue fills, the tasks
    stop reading from their replicas, and no new request is taken.
    """

    def __init__(
        self,
        inference: Inference,
        settings: GatewaySettings,
        new_caller: Callable[[], Caller],
        *,
        ends_on_error: bool,
    ) -> None:
        self._inference = inference
        self._new_caller = new_caller
        self._ends_on_error = ends_on_error
        self._max_requests = settings.max_requests_per_stream
        self._max_request_bytes = settings.max_message_mb << 20
        self._outbox: asyncio.Queue[bytes | RequestError | None] = asyncio.Queue(_UNSENT_RESPONSES)
        self._requests = 0
        self._request_bytes = 0
        self._relieved = asyncio.Event()

    async def run(
        self, messages: AsyncIterator[bytes], write: Callable[[bytes], Awaitable[None]]
    ) -> None:
        """Serve until the client has no more to ask, and all is answered."""
        reader = asyncio.create_task(self._read(messages))
        try:
            while (item := await self._outbox.get()) is not None:
                if isinstance(item, RequestError):
                    raise item
                self._relieved.set()
                await write(item)
        finally:
            reader.cancel()
            await asyncio.gather(reader, return_exceptions=True)

    async def _read(self, messages: AsyncIterator[bytes]) -> None:
        async with asyncio.TaskGroup() as answers:
            async for raw in messages:
                self._requests += 1
                self._request_bytes += len(raw)
                answers.create_task(self._answer(raw, self._new_caller()))
                while self._is_full():
                    self._relieved.clear()
                    await self._relieved.wait()
        await self._outbox.put(None)

    def _is_full(self) -> bool:
        return (
            self._outbox.full()
            or self._requests >= self._max_requests
            or self._request_bytes >= self._max_request_bytes
        )

    async def _answer(self, raw: bytes, caller: Caller) -> None:
        request = service_pb2.ModelInferRequest()
        try:
            request = wire.parse_request(raw)
            await self._relay(self._inference.stream(request, raw, caller), caller)
        except RequestError as error:
            await self._outbox.put(error if self._ends_on_error else error_response(request, error))
        finally:
            self._requests -= 1
            self._request_bytes -= len(raw)
            self._relieved.set()

    async def _relay(self, responses: AsyncGenerator[bytes, None], caller: Caller) -> None:
        try:
            async with aclosing(responses):
                async for response in responses:
                    await self._queue(response, caller)
        except RequestError:
            raise
        except Exception:  # a fault of ours must not take the stream's other requests with it
            logger.exception("a request failed in the gateway")
            raise RequestError(Code.INTERNAL, "the gateway failed; its log says why") from None

    async def _queue(self, response: bytes, caller: Caller) -> None:
        if not self._outbox.full():
            self._outbox.put_nowait(response)
            return
        try:
            # Or a client that never reads again would hold its leases for ever.
            await asyncio.wait_for(self._outbox.put(response), caller.deadline_s - time.monotonic())
        except TimeoutError:
            raise RequestError(Code.DEADLINE_EXCEEDED, "the client stopped reading") from None
