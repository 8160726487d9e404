"""Guided decoding with a random model, which has no idea of its own what JSON is."""

import json
import re
import threading
import uuid
from dataclasses import replace

import jsonschema
import pytest
import tokenizers

from headrace.core.errors import Code
from headrace.core.requests import Guide, Sampling, TokenRequest
from headrace.runtime.engine import guidance
from headrace.runtime.engine.constraints import Constraint, Grammars
from headrace.runtime.engine.loading import load_engine
from headrace.runtime.engine.options import EngineOptions
from headrace.runtime.engine.process import EngineProcess
from support.schemas import SCHEMAS, record
from support.tiny_models import run, write_tiny_llm, write_tiny_model

START, END, END_OF_TURN = 1, 2, 3
TOKENIZER_SIZE = 295  # of the model's 300


def byte(character):
    return 4 + ord(character)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_llm(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def new_engine(folder):
    return lambda **options: load_engine(folder, EngineOptions(dtype="float32", **options))


@pytest.fixture(scope="module")
def text_of(folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return lambda tokens: tokenizer.decode([START, *tokens], False).removeprefix("<s>")


def guided(kind, text="", seed=0, bias=(), **settings):
    guide = Guide(kind, text if isinstance(text, str) else json.dumps(text))
    sampling = Sampling(temperature=1, seed=seed, logit_bias=bias)
    request = TokenRequest([START, 9 + seed % 200], 150, sampling=sampling, end_id=END, guide=guide)
    return replace(request, **settings)


def under_schemas(count):
    closing = tuple((byte(each), 3.0) for each in '"]}')
    return [
        guided("json_schema", SCHEMAS[seed % len(SCHEMAS)], seed, closing) for seed in range(count)
    ]


def errors_of(engine, *requests):
    sequences, errors = [engine.add(each) for each in requests], {}
    while engine.busy:
        errors |= {each.sequence: each.error for each in engine.step()}
    return [errors[each] for each in sequences]


def test_every_sampled_answer_that_ends_by_itself_is_valid(new_engine, text_of):
    requests = under_schemas(200)
    answers = run(new_engine(), *requests)
    ended = [pair for pair in zip(requests, answers, strict=True) if len(pair[1]) < 150]
    for request, answer in ended:
        jsonschema.validate(json.loads(text_of(answer)), json.loads(request.guide.text))
    assert len(ended) > 170
    assert len({request.guide for request, _ in ended}) == len(SCHEMAS)
    assert max(map(max, answers)) < TOKENIZER_SIZE


@pytest.mark.parametrize(
    "options",
    [{"overlap": True}, {"overlap": True, "speculation": True}, {"kv_cache_tokens": 64}],
    ids=str,
)
def test_overlap_speculation_and_preemption_change_no_guided_answer(new_engine, options):
    requests = [replace(each, max_tokens=30) for each in under_schemas(len(SCHEMAS))]
    requests += [replace(each, guide=None) for each in requests[:3]]
    engine = new_engine(**options)
    assert run(engine, *requests) == run(new_engine(), *requests)
    assert engine.stats().free_blocks == engine.stats().blocks


def test_guides_and_penalties_leave_steps_overlapping_and_sit_none_out(new_engine, monkeypatch):
    monkeypatch.setattr(guidance, "_PATIENCE_S", 30)
    engine = new_engine(overlap=True)
    request = guided("regex", "[0-9]{20}", sampling=Sampling(repetition_penalty=1.2))
    sequence = engine.add(request)
    seen = [(engine.step(), engine.stats().steps, sequence.output_length)[1:] for _ in range(4)]
    assert seen == [(1, 0), (2, 1), (3, 2), (4, 3)]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    "slow", [(Grammars, "_compile"), (Constraint, "advance")], ids=["", "mask"]
)
def test_slow_grammar_holds_up_only_its_own_request(new_engine, monkeypatch, slow, overlap):
    request, plain = guided("regex", "[0-9]{20}"), TokenRequest([START], 10)
    expected, released, real = run(new_engine(), request), threading.Event(), getattr(*slow)

    def held(self, given):
        assert not given or released.wait(30)
        return real(self, given)

    monkeypatch.setattr(*slow, held)
    engine = new_engine(overlap=overlap)
    waiting = engine.add(request)
    while slow[0] is Constraint and not waiting.output:
        engine.step()
    other = engine.add(plain)
    for _ in range(11):
        engine.step()
    assert (other.output_length, waiting.output_length) == (10, int(slow[0] is Constraint))
    released.set()
    run(engine)
    assert [waiting.output] == expected


def test_stream_resumes_inside_its_grammar_with_its_penalties_and_its_seed(new_engine):
    engine = new_engine()
    request = guided("regex", "<[a-f]{9}-[0-9]{9}>")
    request.sampling = replace(request.sampling, frequency_penalty=1.5)
    (whole,) = run(engine, request)
    cuts = range(1, len(whole) + 1)
    resumed = [replace(request, prompt=request.prompt + whole[:n], answered_tokens=n) for n in cuts]
    assert run(engine, *resumed) == [whole[n:] for n in cuts]


def test_end_tokens_come_only_where_the_grammar_may_end(new_engine, text_of):
    ends = {"stop_sequences": ((END_OF_TURN,),)}
    answers = run(
        new_engine(),
        guided("regex", "[0-9]{3,9}", bias=((END, 99.0),), **ends),
        guided("regex", "[0-9]{3,9}", bias=((END_OF_TURN, 99.0),), **ends),
        guided(
            "regex", "[0-9]{3,9}", bias=((END, 99.0), (END_OF_TURN, 99.0)), min_tokens=5, **ends
        ),
        guided("regex", "[0-9]{3,9}", bias=((END, 99.0), (0, 99.0), (299, 99.0)), end_id=None),
        guided("regex", "[0-9]{3}", min_tokens=20),
    )
    shapes = [re.sub(r"\d", "0", text_of(each)) for each in answers]
    assert shapes[2].removesuffix("<|eot|>") == "00000"
    assert shapes[:2] + shapes[3:] == ["000", "000<|eot|>", "000000000", "000"]


def test_model_that_loves_blanks_still_ends(new_engine, text_of):
    blanks = tuple((token, 30.0) for token in (byte(" "), byte("\n"), byte("\t"), 260))
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 1}
    for answer in run(new_engine(), *(guided("json_schema", schema, n, blanks) for n in range(6))):
        assert json.loads(text_of(answer)) in ([True], [False])


def tags(**settings):
    content = {"type": "json_schema", "json_schema": {"enum": [1, 2]}}
    return {"tags": [{"begin": "<s>f(", "content": content, "end": ")<|eot|>"}], **settings}


def thought(end):
    thinking = {"type": "tag", "begin": "", "content": {"type": "any_text"}, "end": end}
    return {"type": "sequence", "elements": [thinking, {"type": "const_string", "value": "7"}]}


CALL = r"<s>f\([12]\)<\|eot\|>"


@pytest.mark.parametrize(
    ("kind", "text", "pattern"),
    [
        ("json", "", r"\{.*\}"),
        ("regex", r"^\d{2}/\w$", r"[0-9]{2}/[0-9A-Za-z_]"),
        ("ebnf_grammar", 'root ::= "(" root ")" | [xy]', r"\(*[xy]\)*"),
        ("tags_with_separator", tags(separator=";", at_least_one=True), f"{CALL}(;{CALL})*"),
        (
            "triggered_tags",
            tags(triggers=["<s>"], stop_after_first=True),
            f"(.*{CALL})|(?!.*<s>).*",
        ),
        ("sequence", thought("<|eot|>"), r".*<\|eot\|>7"),
        ("sequence", thought("}"), r"[^}]*\}7"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_each_kind_of_guide_is_followed(new_engine, text_of, kind, text, pattern):
    if isinstance(text, dict):
        kind, text = "structural_tag", {"type": "structural_tag", "format": {"type": kind} | text}
    eager = tuple((each, 5.0) for each in (START, END_OF_TURN, byte("}"), byte('"')))
    answers = run(new_engine(), *(guided(kind, text, seed, eager) for seed in range(4)))
    for answer in answers:
        assert re.fullmatch(pattern, text_of(answer), re.DOTALL)
    if "<|eot|>" in json.dumps(text):  # as the token, and not its letters
        assert any(END_OF_TURN in each for each in answers)


@pytest.mark.parametrize("overlap", [False, True])
def test_guide_that_fails_fails_only_its_own_request(new_engine, overlap):
    endless = {"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "required": ["a"]}
    engine = new_engine(overlap=overlap)
    *errors, fine = errors_of(
        engine,
        guided("json_schema", {"type": "array", "uniqueItems": True}),
        guided("json_schema", endless | {"$defs": {"a": {"$ref": "#/$defs/a"}}}),
        guided("regex", "12", banned_sequences=((byte("2"),),)),
        guided("regex", "12", answered_tokens=1),
        guided("regex", "12"),
    )
    reasons = ["uniqueItems", "cannot be enforced", "bad_words", "does not follow the regex"]
    for error, reason in zip(errors, reasons, strict=True):
        assert (error.code, reason in str(error)) == (Code.INVALID_ARGUMENT, True)
    assert fine is None
    assert engine.stats().free_blocks == engine.stats().blocks


def test_cancelled_guide_leaves_nothing_behind(new_engine):
    engine = new_engine(overlap=True)
    running = engine.add(guided("regex", "[0-9]{99}"))
    while not running.output:
        engine.step()
    for sequence in (running, engine.add(guided("json"))):
        engine.cancel(sequence)
    assert (engine.busy, engine.step(), engine._guidance.guided) == (False, [], {})


@pytest.mark.parametrize(
    "token", [None, "<0x"], ids=["no tokenizer", "one that llguidance fails on"]
)
def test_model_whose_tokenizer_cannot_be_used_refuses_only_guides(folder, tmp_path, token):
    write_tiny_model(tmp_path)
    if token:
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        tokenizer["model"]["vocab"][token] = TOKENIZER_SIZE
        (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    engine = load_engine(tmp_path, EngineOptions())
    error, none = errors_of(engine, guided("json"), TokenRequest([START], 2))
    assert ("tokenizer.json" in str(error), none) == (True, None)


def test_guides_errors_and_log_probabilities_cross_from_the_engines_process(folder, new_engine):
    asks = {"logprobs": 2, "prompt_logprobs": 1}
    requests = [guided("regex", "[0-9]{9}", stream=each, **asks) for each in (False, True)]
    engine, here = EngineProcess(folder, EngineOptions(dtype="float32"), 0.025), new_engine()
    heard = {engine.add(each): [] for each in [guided("regex", "(", stream=True), *requests]}
    while engine.busy:
        for each in engine.step():
            heard[each.sequence].append(each)
    engine.close()
    expected = here.add(requests[0])
    run(here)
    refused, *answers = heard.values()
    assert (refused[-1].finished, refused[-1].error.code) == (True, Code.INVALID_ARGUMENT)
    for pieces in answers:
        assert [token for each in pieces for token in each.tokens] == expected.output
        scores = [each.scores for each in pieces if each.tokens]
        values = [logprob.value for each in scores for logprob in each.answer]
        assert values == pytest.approx([each.value for each in expected.logprobs], abs=1e-4)
        assert [bool(each.prompt) for each in scores] == [True] + [False] * (len(scores) - 1)


@pytest.mark.parametrize("spelling", ["</s>", "<|eot|>"])
def test_special_tokens_spelling_in_a_guide_is_written_as_text(new_engine, text_of, spelling):
    requests = guided("json_schema", {"const": spelling}), guided("regex", re.escape(spelling))
    answers = run(new_engine(), *requests)
    assert list(map(text_of, answers)) == [json.dumps(spelling), spelling]
    assert min(map(min, answers)) > END_OF_TURN


def test_spelling_that_a_pattern_hides_never_ends_the_answer_early(new_engine):
    (error,) = errors_of(new_engine(), guided("regex", "a[<]/s>b"))
    assert error.code == Code.INVALID_ARGUMENT


def test_schemas_as_zod_and_pydantic_write_them_are_followed(new_engine, text_of):
    properties = {
        "record": {"type": "object", "propertyNames": {"type": "string"}, "maxProperties": 0},
        "optional": {"anyOf": [{"not": {}}, {"const": 1}]},
        "format": {"type": "string", "format": "password", "maxLength": 0},
        "id": {"type": "string", "format": "uuid4"},
    }
    request = guided("json_schema", record(**properties), max_tokens=500)
    (answer,) = run(new_engine(), request)
    written = json.loads(text_of(answer))
    assert uuid.UUID(written.pop("id")).version == 4
    assert written == {"record": {}, "optional": 1, "format": ""}
