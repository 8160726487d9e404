"""Whether each sampling setting does anything.

A greedy answer on a GPU can drift from one run to the next, so a changed answer is not enough, and
one that stays the same may be chance. Settings that narrow the choice are judged by how many first
tokens they leave. The others are judged only within the text that two greedy runs share.
"""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import takewhile
from typing import Any

from headrace.control.checkup.client import CHAT, Answer, Unanswered
from headrace.control.checkup.exam import Exam
from headrace.control.checkup.findings import Finding, shown

_OPEN_PROMPTS = ("Once upon a time, there was a", "My three favourite things are")
_BRIEF_PROMPTS = ("What is the capital of France?", "Reply with the one word yes.")
_HOT = 2.0
_DRAWS = 6
_MANY = 4  # first tokens, where two would be right and rounding may add a third
_TOKENS = 24
_ENOUGH_CHARS = 48
_MORE_TOKENS = 6
_SCHEMA = {
    "type": "object",
    "properties": {"fruit": {"type": "string", "enum": ["quince"]}},
    "required": ["fruit"],
    "additionalProperties": False,
}
_ONLY_VALID = '{"fruit":"quince"}'


async def temperature(exam: Exam) -> Finding:
    exam.spread = len(await _first_tokens(exam, temperature=_HOT))
    if exam.spread > 2:
        return Finding("ok")
    texts = [(await exam.ask(_OPEN_PROMPTS[0], 8, temperature=_HOT)).text for _ in range(_MANY)]
    if len(set(texts)) == _MANY:
        return Finding("ok")
    if exam.spread == 1 and texts.count(max(texts, key=texts.count)) >= _MANY - 1:
        return Finding("fail", f"at temperature {_HOT:g} it keeps saying {shown(texts[0])}")
    return Finding("unknown", "its answers vary no more than rounding could make them")


async def narrows(exam: Exam, **settings: Any) -> Finding:
    tokens = await _first_tokens(exam, **{"temperature": _HOT} | settings)
    if len(tokens) >= _MANY:
        given = ", ".join(f"{name} {value:g}" for name, value in settings.items())
        return Finding("fail", f"with {given} it still drew {len(tokens)} different first tokens")
    is_only_greedy = "temperature" in settings and len(tokens) == 1
    if is_only_greedy or (exam.spread >= _MANY and len(tokens) <= 2):
        return Finding("ok")
    return Finding("unknown", "its answers vary too little without it to tell")


async def seed(exam: Exam) -> Finding:
    """Rounding can spoil a seeded draw too, so one pair that differs proves nothing."""
    pairs = [
        [(await exam.ask(_OPEN_PROMPTS[0], 4, temperature=1.3, seed=each)).text for _ in range(2)]
        for each in (1, 2, 3, 4)
    ]
    repeated = {first for first, second in pairs if first == second}
    if len(repeated) > 1:
        return Finding("ok")
    if not repeated:
        return Finding("fail", f"none of {len(pairs)} seeds gave the same answer twice")
    return Finding("unknown", "too few seeds gave an answer of their own twice")


async def penalty(exam: Exam, name: str, values: tuple[float, float]) -> Finding:
    """A reward for repeating is tried too: a penalty does nothing to a text with no repeats."""
    unchanged_chars = 0
    for prompt in _OPEN_PROMPTS:
        steady = await _steady_text(exam, prompt)
        for value in values:
            if not (await exam.ask(prompt, _TOKENS, **{name: value})).text.startswith(steady):
                return Finding("ok")
        unchanged_chars += len(steady)
    if unchanged_chars < _ENOUGH_CHARS * len(_OPEN_PROMPTS):
        return Finding("unknown", "its greedy answers are too short or too unsteady to tell")
    return Finding("fail", f"neither {values[0]:g} nor {values[1]:g} changed an answer")


async def stop(exam: Exam) -> Finding:
    steady = await _steady_text(exam, _OPEN_PROMPTS[0])
    if len(words := steady.split()) < 3:
        return Finding("unknown", "its greedy answers are too short or too unsteady to tell")
    text = (await exam.ask(_OPEN_PROMPTS[0], _TOKENS, stop=[word := words[1]])).text
    if word in text:
        return Finding("fail", f"with the stop string {shown(word)} it said {shown(text)}")
    if text.strip() == steady.partition(word)[0].strip():
        return Finding("ok")
    return Finding("unknown", "the answer took another way before the stop string")


async def bad_words(exam: Exam) -> Finding:
    """The OpenAI API has no such setting. A model may spell a banned word in other tokens."""
    steady = await _steady_text(exam, _OPEN_PROMPTS[0])
    if not (word := re.search(r"(?<!\S)[A-Za-z]+(?=\s)", steady)):
        return Finding("unknown", "its greedy answer has no word to ban")
    body = {"text_input": _OPEN_PROMPTS[0], "max_tokens": _TOKENS, "bad_words": [word[0]]}
    text = (await exam.client.post(exam.target, "generate", body))["text_output"]
    if not text.startswith(steady[: word.end() + 1]):
        return Finding("ok")
    if text in (each.text for each in exam.baselines[_OPEN_PROMPTS[0]]):
        return Finding("fail", f"with {shown(word[0])} banned it said {shown(text)}")
    return Finding("unknown", "it may have spelt the banned word in other tokens")


async def lengthens(exam: Exam, name: str) -> Finding:
    async def ask(prompt: str, **settings: Any) -> Answer:
        settings = {"max_tokens": _TOKENS, "temperature": 0} | settings
        return await exam.client.ask(exam.target, CHAT, prompt, settings)

    for prompt in _BRIEF_PROMPTS:
        try:
            brief = await ask(prompt)
        except Unanswered as error:
            if error.status not in (400, 501):
                raise
            return Finding("unknown", "it takes no chat, so it cannot be asked for a brief answer")
        if brief.finish_reason == "stop" and brief.tokens is not None:
            break
    else:
        return Finding("unknown", "it gave no brief, counted answer to lengthen")
    wanted = brief.tokens + _MORE_TOKENS
    longer = await ask(
        prompt, max_tokens=wanted, **{name: wanted if name == "min_tokens" else True}
    )
    if longer.finish_reason == "length" or (longer.tokens or 0) >= wanted:
        return Finding("ok")
    return Finding("fail", f"it stopped after {longer.tokens} tokens, where {wanted} were due")


async def response_format(exam: Exam) -> Finding:
    """Nothing but the schema tells the model of the one answer that fits."""
    if not exam.passed("chat"):
        return Finding("unknown", "it gave no chat answer, so it was sent no schema")
    body = {
        "model": exam.target.model,
        "messages": [{"role": "user", "content": _BRIEF_PROMPTS[0]}],
        "max_tokens": _TOKENS,
        "temperature": 0,
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _SCHEMA}},
    }
    choice = (await exam.client.post(exam.target, CHAT, body))["choices"][0]
    text = choice["message"].get("content") or ""
    if (compact := "".join(text.split())) == _ONLY_VALID:
        return Finding("ok")
    if choice.get("finish_reason") == "length" and _ONLY_VALID.startswith(compact):
        return Finding("unknown", "it spent its tokens on reasoning or on blanks")
    return Finding("fail", f"it said {shown(text)}, where the schema allows only {_ONLY_VALID}")


async def _first_tokens(exam: Exam, **settings: Any) -> set[str]:
    return {(await exam.ask(_OPEN_PROMPTS[0], 1, **settings)).text for _ in range(_DRAWS)}


async def _steady_text(exam: Exam, prompt: str) -> str:
    if prompt not in exam.baselines:
        exam.baselines[prompt] = await exam.ask(prompt, _TOKENS), await exam.ask(prompt, _TOKENS)
    pairs = zip(*(each.text for each in exam.baselines[prompt]), strict=False)
    return "".join(one for one, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


CHECKS: dict[str, Callable[[Exam], Awaitable[Finding]]] = {
    "temperature": temperature,
    "temperature 0": partial(narrows, temperature=0),
    "top_k": partial(narrows, top_k=2),  # the gateway itself takes 1 for greedy
    "top_p": partial(narrows, top_p=0.0001),
    "seed": seed,
    "stop": stop,
    "presence_penalty": partial(penalty, name="presence_penalty", values=(-2, 2)),
    "frequency_penalty": partial(penalty, name="frequency_penalty", values=(-2, 2)),
    "repetition_penalty": partial(penalty, name="repetition_penalty", values=(0.5, 2)),
    "bad_words": bad_words,
    "min_tokens": partial(lengthens, name="min_tokens"),
    "ignore_eos": partial(lengthens, name="ignore_eos"),
    "response_format": response_format,
}
"""In order: those that narrow the choice need to know how wide `temperature` found it."""
