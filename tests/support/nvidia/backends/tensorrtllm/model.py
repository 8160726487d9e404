"""A stand-in for NVIDIA's C++ backend, with the same processes. It counts up from the prompt.

In leader mode each rank's server joins MPI, and all but the first wait in the model's load. Under
the orchestrator it spawns a worker.
"""

import json
import os
import threading
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb

WORKER = Path(__file__).with_name("trtllmExecutorWorker")


class TritonPythonModel:
    def initialize(self, arguments):
        self.peers = None
        read_guided_decoding(json.loads(arguments["model_config"])["parameters"])
        # The real models share Triton's one process, which joins MPI once. Here each has its own.
        if (own := Path(arguments["model_repository"])) != min(own.parent.iterdir()):
            return
        from mpi4py import MPI

        self.peers = MPI.COMM_WORLD
        if os.environ.get("TRTLLM_ORCHESTRATOR") == "1":
            self.peers = MPI.COMM_SELF.Spawn(str(WORKER), maxprocs=1)
        elif MPI.COMM_WORLD.Get_rank():
            MPI.COMM_WORLD.recv()
            MPI.Finalize()
            threading.Event().wait()

    def execute(self, requests):
        for request in requests:
            given = {each.name(): each.as_numpy().ravel() for each in request.inputs()}
            counting = (given["input_ids"][-1], given["request_output_len"][0])
            threading.Thread(target=count, args=(request.get_response_sender(), *counting)).start()

    def finalize(self):
        if self.peers and self.peers.Is_inter():
            self.peers.send("stop", 0)
            self.peers.Disconnect()
        elif self.peers:
            for rank in range(1, self.peers.Get_size()):
                self.peers.send("stop", rank)


def read_guided_decoding(parameters):
    """As getGuidedDecodingConfigFromParams, which fails the load."""
    backend, path = (
        parameters[key]["string_value"]
        for key in ("guided_decoding_backend", "xgrammar_tokenizer_info_path")
    )
    if backend and path:
        info = json.loads(Path(path).read_text())
        assert backend == "xgrammar"
        assert isinstance(info["tokenizer_str"], str)
        assert all(isinstance(each, str) for each in info["encoded_vocab"])
        assert all(isinstance(each, int) for each in info["stop_token_ids"])


def count(sender, last, length):
    for token in range(last + 1, last + 1 + length):
        time.sleep(float(os.environ.get("STAND_IN_STEP_S", "0.002")))
        ids = pb.Tensor("output_ids", np.array([[[token]]], np.int32))
        length = pb.Tensor("sequence_length", np.array([[1]], np.int32))
        sender.send(pb.InferenceResponse([ids, length]))
    sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
