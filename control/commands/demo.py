"""`headrace demo`"""

from dataclasses import asdict

from rich.table import Table

from headrace.control.client import Reply, ask
from headrace.control.commands.ask import summary
from headrace.control.commands.serve import with_options
from headrace.control.config_file import load_config
from headrace.control.stack import Stack
from headrace.control.terminal import console, notes, print_json, printable
from headrace.core.names import ENSEMBLE
from headrace.scheduler.app.ports import Endpoints
from headrace.scheduler.telemetry.logs import log_to_stderr

PROMPTS = (
    "You have an issues.",
    "What is the capital of France?",
    "Summarize: The library will close for repairs in June. Books may be returned at the town "
    "hall until it reopens in September, and no late fees will be charged.",
    "Suggest related questions about volcanoes.",
)


def demo(*, as_json: bool) -> None:
    log_to_stderr()
    notes.print(
        "gRPC client → gateway → two Triton replicas (classifier → router → LLMs).\n"
        "The first run downloads 1.2 GB of models.",
        style="dim",
    )

    async def send_examples(endpoints: Endpoints) -> None:
        replies = []
        for prompt in PROMPTS:
            replies.append(await ask(endpoints.grpc, ENSEMBLE, prompt))
            if not as_json:
                _show(replies[-1])
        if as_json:
            print_json([asdict(reply) for reply in replies])
        else:
            notes.print('\nNext: `headrace serve`, then `headrace ask "Your text"`.', style="dim")

    any_ports = {"http_port": 0, "grpc_port": 0, "metrics_port": 0}
    Stack(lambda: with_options(load_config(), any_ports)).run(send_examples)


def _show(reply: Reply) -> None:
    exchange = Table.grid(padding=(0, 1))
    exchange.add_row(">", reply.prompt, style="bold")
    exchange.add_row("", printable(reply.text), style="green")
    exchange.add_row("", summary(reply), style="dim")
    console.print()
    console.print(exchange)
