from random import Random

from tritonclient.grpc import service_pb2

from headrace.core.contracts.tensors import Tensor
from headrace.scheduler.upstreams.triton import wire


def streamed(tokens, *, padding=0, final=False, error=""):
    message = service_pb2.ModelStreamInferResponse(error_message=error)
    message.infer_response.parameters[wire.FINAL_RESPONSE].bool_param = final
    if tokens is not None:
        ids = [*tokens, *[1] * padding]
        tensors = [
            Tensor("batch_index", "INT32", (1, 1), [0]),
            Tensor("output_ids", "INT32", (1, 1, len(ids)), ids),
            Tensor("sequence_length", "INT32", (1, 1), [len(tokens)]),
        ]
        wire.write_outputs(message.infer_response, tensors)
    return message.SerializeToString()


def test_short_cuts_read_what_a_full_parse_would():
    source = Random(0)
    for _ in range(300):
        reader = wire.TokenReader()
        for _ in range(12):
            tokens = source.choices([0, 1, 2, 1074, 70_000], k=source.choice([0, 1, 1, 1, 2]))
            final = source.random() < 0.1
            raw = streamed(tokens, padding=source.choice([0, 0, 1]), final=final)
            assert reader.read(raw) == (tuple(tokens), final)
            assert not wire.is_empty_final(raw)
            assert not wire.streamed_error(raw)
    assert wire.is_empty_final(streamed(None, final=True))
    assert wire.streamed_error(streamed([1], error="no")) == "no"
