"""Whether a pool's models may be published.

Every build decides anew, from cached scores, because the limits and what is live can change while
a checkpoint does not. A comparison that cannot be made is a failure.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from headrace.builders.build.live import Live, LiveVersion, current_version, live_models
from headrace.builders.build.plan import BuildPlan
from headrace.builders.build.scoring import measures_of
from headrace.builders.build.sources import Source
from headrace.builders.build.steps import Step
from headrace.builders.quality.report import (
    GateReport,
    Values,
    judge_beside,
    judge_build,
    values_of,
)
from headrace.builders.repository.files import REPOSITORY, WEIGHTS
from headrace.builders.repository.reading import read_config
from headrace.core.config.models import CrossEncoder, EmbeddingModel, Encoder, OnnxModel
from headrace.core.errors import SetupError
from headrace.core.names import CLASSIFIER, flat_name
from headrace.runtime.settings import from_parameters

Model = TypeVar("Model", bound=OnnxModel)
RunStep = Callable[[str, Step, Source], None]
"""Runs a step unless it is cached, given a name to show and the source that it reads."""


@dataclass(frozen=True, slots=True)
class Verdict:
    """On one model."""

    alone: GateReport
    """On the floors, and beside its own source."""
    beside: Mapping[str, GateReport] = field(default_factory=dict)
    """By the name of what is live."""
    forced_before: list[str] = field(default_factory=list)
    """What these very weights failed, when they were forced into the pool."""
    unscored: str | None = None
    """Why it has no scores, and so has not passed either."""

    @property
    def failures(self) -> list[str]:
        return self.alone.failures + [
            f"beside {name}, {failure}"
            for name, report in self.beside.items()
            for failure in report.failures
        ]

    def as_json(self) -> dict[str, object]:
        unknown = {"passed": None, "unscored": self.unscored} if self.unscored else {}
        return (
            replace(self.alone, failures=self.failures).as_json()
            | {"beside": {name: report.as_json() for name, report in self.beside.items()}}
            | unknown
        )


def judge_llm(plan: BuildPlan, name: str, run: RunStep) -> Verdict:
    llm = plan.llms[name]
    assert llm.source, "only a dry run lacks one"
    if llm.unscored:
        return _unscored(plan, name)
    assert llm.original
    for step in llm.scoring_steps:
        run(name, step, llm.source)
    measures, gate = measures_of(llm.scored, plan.store.cache), llm.llm.gate
    alone = judge_build(measures, gate, has_original=not llm.original.fp8)
    if (own := current_version(plan, plan.pool, name)) and _is_scored_by(own, llm.scored):
        return Verdict(alone, forced_before=own.built.forced)

    def beside(live: Live) -> GateReport:
        return judge_beside(measures, _scores(live, plan, name, run), gate)

    return Verdict(alone, _each_live(plan, name, beside))


def _unscored(plan: BuildPlan, name: str) -> Verdict:
    """Nothing is known of it until its probe, so it replaces other weights only if forced."""
    llm = plan.llms[name]
    verdict = Verdict(GateReport({}, {}, []), unscored=llm.unscored)
    if (own := current_version(plan, plan.pool, name)) and _is_scored_by(own, llm.scored):
        return replace(verdict, forced_before=own.built.forced)

    def beside(_: Live) -> GateReport:
        raise SetupError(llm.unscored)

    return replace(verdict, beside=_each_live(plan, name, beside))


def judge_encoder(plan: BuildPlan, name: str, run: RunStep) -> Verdict:
    from headrace.builders.quality import encoders  # needs onnxruntime

    source = plan.encoders[name]
    assert source, "only a dry run lacks one"
    model = source.checkpoint
    if step := plan.exports.get(name):
        run(name, step, source)
        model = model.model_copy(update={"source": str(plan.store.cache / step.name)})
    if isinstance(model, CrossEncoder):
        scores = encoders.score_halves(model)

        def beside_scores(live: Live) -> GateReport:
            return encoders.judge_reranker(scores, encoders.score_halves(_held(CrossEncoder, live)))

        return Verdict(encoders.judge_reranker(scores), _each_live(plan, name, beside_scores))
    assert isinstance(model, Encoder)
    vectors = encoders.embed_halves(model)
    if name == CLASSIFIER:  # its head is fitted to it, and nobody keeps its vectors
        return Verdict(encoders.judge_alone(vectors))

    def beside(live: Live) -> GateReport:
        return encoders.judge_beside(vectors, encoders.embed_halves(_held(EmbeddingModel, live)))

    return Verdict(encoders.judge_alone(vectors), _each_live(plan, name, beside))


def _each_live(
    plan: BuildPlan, name: str, beside: Callable[[Live], GateReport]
) -> dict[str, GateReport]:
    reports = {}
    for live in live_models(plan, name):
        try:
            reports[str(live)] = beside(live)
        except SetupError as error:
            reports[str(live)] = GateReport({}, {}, [f"which is better is unknown: {error}"])
    return reports


def _is_scored_by(live: LiveVersion, step: Step) -> bool:
    """Whether it has the same weights, so that publishing changes no answer."""
    try:
        return live.built.scored_by == step.name
    except SetupError:
        return False


def _scores(live: Live, plan: BuildPlan, name: str, run: RunStep) -> Values:
    scoring, cache = plan.llms[name].scoring, plan.store.cache
    if isinstance(live, LiveVersion) and live.built.scored_on == scoring.fingerprint:
        return live.built.scores
    source = live.checkpoint(cache)
    run(f"{name}, {live}", step := scoring.alone(str(source.folder), source.revision), source)
    return values_of(measures_of(step, cache))


def _held(kind: type[Model], live: Live) -> Model:
    assert isinstance(live, LiveVersion), "only an LLM's pools have sources of their own"
    folder = live.folder / REPOSITORY / flat_name(live.model)
    parameters = read_config(folder / "config.pbtxt").parameters
    held = from_parameters(kind, {key: each.string_value for key, each in parameters.items()})
    return held.model_copy(update={"source": str(folder / "1" / WEIGHTS)})
