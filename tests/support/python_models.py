"""Small Python models for a real Triton, which behave as other people's do."""

import textwrap

_CONFIG = """
name: "{name}"
backend: "python"
max_batch_size: 1
input [{{name: "x", data_type: TYPE_INT32, dims: [1]}}]
output [{{name: "x", data_type: TYPE_INT32, dims: [1]}}]
instance_group [{{kind: KIND_CPU}}]
"""
_DECOUPLED = "model_transaction_policy {decoupled: true}\n"
_SEQUENCES = """
sequence_batching {
  max_sequence_idle_microseconds: 60000000
  oldest {max_candidate_sequences: 16}
}
"""
_MODULE = """
import numpy as np
import triton_python_backend_utils as pb

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL

def answer(x):
    return pb.InferenceResponse([pb.Tensor("x", np.array([[x]], np.int32))])

class TritonPythonModel:
    def initialize(self, arguments):
        self.state = {{}}

    def execute(self, requests):
        responses = [self.serve(each, each.inputs()[0].as_numpy().item()) for each in requests]
        return responses if responses[0] else None

    def serve(self, request, x):
{body}
"""

_MODELS = {
    # As NVIDIA's tensorrt_llm_bls does, it sends an error and then its final flag alone.
    "late_final": (
        _DECOUPLED,
        """
        sender = request.get_response_sender()
        refusal = pb.InferenceResponse(error=pb.TritonError("x must not be negative"))
        sender.send(refusal if x < 0 else answer(x))
        sender.send(flags=FINAL)
        """,
    ),
    "raising": (
        "",
        """
        if x < 0:
            raise ValueError("x must not be negative")
        return answer(x)
        """,
    ),
    # It sends a whole sequence's running totals as responses to the sequence's first request.
    "first_sender": (
        _DECOUPLED + _SEQUENCES,
        """
        key, sender = request.correlation_id(), request.get_response_sender()
        if request.flags() & pb.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
            self.state[key] = [sender, 0]
        else:
            sender.send(flags=FINAL)
        first, total = self.state[key]
        self.state[key][1] = total + x
        first.send(answer(total + x))
        if request.flags() & pb.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
            first.send(flags=FINAL)
        """,
    ),
}


def repository_of(*names):
    """The files of a model repository, by path."""
    files = {}
    for name in names:
        settings, body = _MODELS[name]
        files[f"{name}/config.pbtxt"] = _CONFIG.format(name=name) + settings
        files[f"{name}/1/model.py"] = _MODULE.format(
            body=textwrap.indent(textwrap.dedent(body), " " * 8)
        )
    return files
