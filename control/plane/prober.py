"""When each model's pools are probed, and with what."""

import secrets
from importlib import resources
from pathlib import Path
from random import Random

from headrace.builders.tables import read_table, read_texts
from headrace.control.plane.state import State
from headrace.control.rollouts.probes import Baselines, Probe
from headrace.control.rollouts.traffic import Traffic
from headrace.core.config.hybrid import Probes
from headrace.core.config.schema import Config
from headrace.core.errors import ConfigError
from headrace.scheduler.telemetry.reports import Answers, Round

MAX_PROBES = 200
MAX_PROBE_CHARS = 8000

_SHIPPED = Path(str(resources.files("headrace.control.plane") / "probes.csv"))
_ROLLOUT_INTERVAL_S = 5.0
_LOST_AFTER_S = 130.0


def read_probes(path: Path, asked_as: str = "") -> list[Probe]:
    found: dict[str, list[str]] = {}
    if path.suffix.lower() == ".txt":
        found = {text: [] for text in read_texts(path)}
    else:
        references = {"reference": ("answer", "correction", "target")}
        for row in read_table(path, {"prompt": ("text", "source", "question")}, references):
            given = [row.text("reference")] if "reference" in row.values else []
            found.setdefault(row.text("prompt"), []).extend(given)
    if len(found) > MAX_PROBES or max(map(len, found)) > MAX_PROBE_CHARS:
        raise ConfigError(
            f"{path}: there may be {MAX_PROBES} probes of {MAX_PROBE_CHARS} characters"
        )
    return [Probe(prompt, tuple(given), asked_as) for prompt, given in found.items()]


def probe_sets(config: Config) -> dict[str, list[Probe]]:
    sets = {}
    for name, llm in config.models.items():
        settings = llm.probes or Probes()
        intent = config.intents.get(settings.intent or "")
        asked_as = repr(
            (settings.max_tokens, intent and (intent.prompt, intent.template, intent.shots))
        )
        sets[name] = read_probes(Path(settings.prompts or _SHIPPED), asked_as)
    return sets


class Prober:
    """Of one model. It has one round out at a time, with whichever gateway reported next."""

    def __init__(self, state: State, config: Config, name: str, probes: list[Probe]) -> None:
        self._state = state
        self._name = name
        self._llm = config.models[name]
        self._settings = self._llm.probes or Probes()
        self._probes = probes
        self._source = Random()
        self._out: tuple[str, str, list[Probe]] | None = None
        """The round's id, the process that has it, and its probes."""
        self._sent_s = float("-inf")
        self._learning = True

    def next_round(self, traffic: Traffic, process: str, now_s: float) -> Round | None:
        """A model that has no `probes` is probed only while a rollout decides its traffic."""
        if not (self._llm.probes or traffic.active or traffic.promoted):
            return None
        if now_s - self._sent_s < (_LOST_AFTER_S if self._out else self._interval_s(traffic)):
            return None
        pools, settings = traffic.split(self._llm).in_use, self._settings
        probes = self._state.read(Baselines, self._name).draw(self._probes, pools, self._source)
        self._out, self._sent_s = (secrets.token_hex(8), process, probes), now_s
        return Round(
            id=self._out[0],
            model=self._name,
            intent=settings.intent,
            pools=pools,
            prompts=[each.prompt for each in probes],
            max_tokens=settings.max_tokens,
        )

    def take(self, rounds: dict[str, Answers], traffic: Traffic, now_s: float) -> None:
        if not (self._out and (answers := rounds.get(self._out[0]))):
            return
        (*_, probes), self._out = self._out, None
        baselines = self._state.read(Baselines, self._name)
        traffic.score(self._llm, probes, answers, baselines, self._settings.margin, now_s)
        self._state.write(self._name, baselines)
        well = [pool for pool, texts in answers.items() if None not in texts]
        self._learning = any(baselines.missing(each, well) for each in self._probes)

    def forget_unless_among(self, processes: list[str]) -> None:
        if self._out and self._out[1] not in processes:
            self._out = None

    def _interval_s(self, traffic: Traffic) -> float:
        """Rounds follow one another at once while there is a question to settle."""
        pools, rollout = traffic.split(self._llm).in_use, traffic.active
        doubts = [drops for pool, drops in traffic.drift.items() if pool in pools]
        doubts += [rollout.stage.quality] if rollout else []
        if self._learning or any(each.is_suspect and not each.is_worse for each in doubts):
            return 0
        return min(self._settings.interval_s, _ROLLOUT_INTERVAL_S if rollout else float("inf"))
