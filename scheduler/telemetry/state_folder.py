"""Where the control process keeps its state, and leaves word for gateways."""

import os
from pathlib import Path

from pydantic import ValidationError

from headrace.core.config.hybrid import ControlSettings
from headrace.core.errors import SetupError
from headrace.scheduler.policy.weights import Weights

TOKEN_VARIABLE = "HEADRACE_CONTROL_TOKEN"


class StateFolder:
    def __init__(self, settings: ControlSettings) -> None:
        assert settings.state
        self.path = folder = Path(settings.state)
        self.database = folder / "control.db"
        self.lock = folder / "control.lock"
        self.address = folder / "address"
        self.token = folder / "token"
        self.weights = Path(settings.weights_file or folder / "weights.json")

    def read_token(self) -> str:
        return (os.environ.get(TOKEN_VARIABLE) or self.token.read_text()).strip()

    def read_weights(self) -> Weights:
        try:
            return Weights.model_validate_json(self.weights.read_bytes())
        except FileNotFoundError:
            return Weights()
        except OSError as error:
            problem = error.strerror
        except ValidationError:
            problem = "it is damaged, or a later Headrace wrote it"
        raise SetupError(f"cannot read the weights in {self.weights}: {problem}")
