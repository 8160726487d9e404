"""Reading each model's probes."""

from importlib import resources
from pathlib import Path

from headrace.builders.examples import read_examples
from headrace.builders.quality.scores import OWN_TEXTS
from headrace.builders.tables import read_texts
from headrace.control.rollouts.probes import Probe, ProbeSet
from headrace.core.config.hybrid import Probes
from headrace.core.config.schema import Config, Intent
from headrace.core.errors import ConfigError
from headrace.core.text.scores import as_typed

MAX_PROBES = 2000
MAX_PROBE_CHARS = 8000

_SHIPPED = Path(str(resources.files("headrace.control.plane") / "probes.csv"))


def read_probes(settings: Probes, intent: Intent | None = None, adapter: str = "") -> ProbeSet:
    path = Path(settings.prompts or _SHIPPED)
    examples = read_examples(path)
    found = examples.references
    longest = max(len(each) for prompt, given in found.items() for each in (prompt, *given))
    if len(found) > MAX_PROBES or longest > MAX_PROBE_CHARS:
        raise ConfigError(
            f"{path}: there may be {MAX_PROBES} probes, with texts of {MAX_PROBE_CHARS} characters"
        )
    if path.suffix.lower() == ".src":  # such files are tokenized
        found = {as_typed(prompt): given for prompt, given in found.items()}
    asked_as = repr(
        (settings.max_tokens, intent and (intent.prompt, intent.template, intent.shots))
    )
    if intent and (adapter or intent.json_schema is not None or intent.reasoning is not None):
        # Left out otherwise, so that the baselines stored by 0.1.0 still hold.
        asked_as += repr((adapter, intent.json_schema, intent.reasoning))
    return ProbeSet(
        tuple(Probe(prompt, tuple(given), asked_as) for prompt, given in found.items()),
        examples.summary
        if settings.prompts
        else f"{len(found)} general prompts, as none are named",
        (intent.prompt or "") if intent else "",
    )


def probe_sets(config: Config) -> dict[str, ProbeSet]:
    sets = {}
    for name, llm in config.models.items():
        settings = llm.probes or Probes()
        if settings.scorer and not Path(settings.scorer).is_file():
            raise ConfigError(f"models.{name}.probes.scorer: there is no file {settings.scorer}")
        intent = config.intents.get(settings.intent or "")
        adapter = intent.model if intent and intent.model != name else ""
        sets[name] = read_probes(settings, intent, adapter)
    if encoders := [*config.embedders, *config.rerankers]:
        texts = tuple(map(Probe, read_texts(OWN_TEXTS)))
        sets |= dict.fromkeys(encoders, ProbeSet(texts, f"{len(texts)} general texts"))
    return sets
