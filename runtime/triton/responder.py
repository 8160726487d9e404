"""The responses to one request of the token contract."""

from headrace.core.contracts import tokens as contract
from headrace.core.contracts.tensors import Inputs, Tensor
from headrace.core.errors import RequestError
from headrace.runtime.triton import backend


class Responder:
    """Ends with exactly one final response, from `add`, `end` or `fail`."""

    def __init__(self, request: backend.Request) -> None:
        self.id: str = request.request_id()
        self._sender = request.get_response_sender()
        self._inputs: Inputs | None = None
        self._request = request
        self._unsent: list[int] = []

    def read(self) -> Inputs:
        inputs = Inputs(backend.from_triton(self._request.inputs()), contract.INPUTS)
        self._inputs = inputs
        if not self._flag("streaming") and not inputs.one("exclude_input_in_output", True):
            self._unsent += inputs.all("input_ids")
        return inputs

    @property
    def cancelled(self) -> bool:
        return bool(self._sender.is_cancelled())

    def add(self, tokens: list[int], *, finished: bool) -> None:
        self._unsent += tokens
        if finished or self._flag("streaming"):
            response = backend.response(self._outputs(self._unsent))
            self._sender.send(response, backend.FINAL if finished else 0)
            self._unsent = []

    def end(self) -> None:
        self._sender.send(flags=backend.FINAL)

    def fail(self, error: RequestError) -> None:
        if self._flag("return_error"):
            report = contract.OUTPUTS["error"].of(f"{error.code.name}: {error}".encode())
            self._sender.send(backend.response([report]))
            self.end()
        else:
            self._sender.send(backend.error_response(error), backend.FINAL)

    def _outputs(self, tokens: list[int]) -> list[Tensor]:
        outputs = contract.write_tokens(tokens)
        if self._inputs and self._flag("return_num_input_tokens"):
            count = self._inputs.one("input_lengths")
            outputs.append(contract.OUTPUTS["num_input_tokens"].of(count))
        if self._flag("return_num_output_tokens"):
            outputs.append(contract.OUTPUTS["num_output_tokens"].of(len(tokens)))
        return outputs

    def _flag(self, name: str) -> bool:
        return bool(self._inputs and self._inputs.one(name))
