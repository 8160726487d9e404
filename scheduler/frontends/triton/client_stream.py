"""One client's ModelStreamInfer call, on which many requests run at once."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing

from tritonclient.grpc import service_pb2

from headrace.core.config.gateway import GatewaySettings
from headrace.core.errors import Code, RequestError
from headrace.scheduler.frontends.triton.inference import Inference, error_response
from headrace.scheduler.pipeline.caller import Caller
from headrace.scheduler.upstreams.triton import wire


class ClientStream:
    """Each request is a task, and they take turns to write.

    Memory is bounded by back-pressure. When the client stops reading, the tasks stop reading from
    their replicas, and new requests are left unread.
    """

    def __init__(
        self,
        inference: Inference,
        settings: GatewaySettings,
        new_caller: Callable[[], Caller],
        write: Callable[[bytes], Awaitable[None]],
        *,
        ends_on_error: bool,
    ) -> None:
        self._inference = inference
        self._new_caller = new_caller
        self._write = write
        self._ends_on_error = ends_on_error
        self._max_requests = settings.max_requests_per_stream
        self._max_request_bytes = settings.max_message_mb << 20
        self._turn = asyncio.Lock()
        self._requests = 0
        self._request_bytes = 0

    async def run(self, messages: AsyncIterator[bytes]) -> None:
        """Serve until the client has no more to ask, and all is answered."""
        try:
            async with asyncio.TaskGroup() as answers:
                async for raw in messages:
                    if (
                        self._requests >= self._max_requests
                        or self._request_bytes >= self._max_request_bytes
                    ):
                        await self._refuse(raw)
                    else:
                        self._requests += 1
                        self._request_bytes += len(raw)
                        answers.create_task(self._answer(raw, self._new_caller()))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _refuse(self, raw: bytes) -> None:
        message = (
            f"a stream may have {self._max_requests} requests open, of "
            f"{self._max_request_bytes >> 20} MB in all; wait for some to end, or open another"
        )
        await self._fail(wire.parse_request(raw), RequestError(Code.RESOURCE_EXHAUSTED, message))

    async def _answer(self, raw: bytes, caller: Caller) -> None:
        request = service_pb2.ModelInferRequest()
        try:
            request = wire.parse_request(raw)
            await self._relay(self._inference.stream(request, raw, caller), caller)
        except RequestError as error:
            await self._fail(request, error)
        except TimeoutError:  # a write that was cut off leaves the stream unusable
            raise RequestError(Code.DEADLINE_EXCEEDED, "the client stopped reading") from None
        finally:
            self._requests -= 1
            self._request_bytes -= len(raw)

    async def _relay(self, responses: AsyncGenerator[bytes, None], caller: Caller) -> None:
        # Or a client that never reads again would hold its leases for ever.
        async with asyncio.timeout(caller.deadline_s - time.monotonic() + 1), aclosing(responses):
            async for response in responses:
                await self._turn.acquire()  # for each token, `async with` costs twice as much
                try:
                    await self._write(response)
                finally:
                    self._turn.release()

    async def _fail(self, request: wire.Message, error: RequestError) -> None:
        if self._ends_on_error:
            raise error
        async with self._turn:
            await self._write(error_response(request, error))
