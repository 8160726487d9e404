"""Whether a replica answers at all, streams, and says where it cut an answer."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from headrace.control.checkup.client import CHAT, COMPLETIONS, Unanswered
from headrace.control.checkup.exam import COUNTING, Exam
from headrace.control.checkup.findings import Finding, shown
from headrace.scheduler.telemetry.inventory import Target

MAX_TRIED_CONTEXT = 4096

# Rounding changes a greedy answer only where two tokens nearly tie, and here none do.
_SURE_PROMPTS = (COUNTING, "Monday, Tuesday, Wednesday, Thursday,", "a b c d e f g h i j")
_SURE_TOKENS = 3
_CHAT_PROMPTS = (
    "What is the capital of France?",
    "Reply with the one word yes.",
    "Repeat exactly: one two three",
)
_CHAT_TOKENS = 16  # a reasoning model's first few are markers, which show as no text
_SURE_CHARS = 12
_TEXTS = ("Where is the nearest station?", "She go to school.", "Sum up this report for me.")
_DOCUMENTS = ("The nearest station is on Mill Street.", *_TEXTS[1:])
_STREAMED_TOKENS = 24
_TRIED_ADAPTERS = 3
_ROOM_TOKENS = 12
_FILLER = " a"
_NO_SUCH_ROUTE = (400, 501)
_OF_A_VENDOR = (
    "The gateway's log has the server's own error. If that is HTTP 401 or 403, correct the pool's "
    "key. If this is a llama.cpp that only embeds, check it with --vendors."
)


async def answers(exam: Exam) -> Finding:
    """An OpenAI server does not say which routes it has, nor whether its model embeds."""
    if exam.target.role == "classifier":
        return await _classifies(exam)
    if exam.target.role == "embedder":
        return await _embeds(exam)
    if exam.target.role == "reranker":
        return await _reranks(exam)
    refusals = []
    for route in (COMPLETIONS, CHAT):
        exam.route = route
        try:
            return await _writes(exam)
        except Unanswered as error:
            if not _may_only_embed(exam.target, error):
                raise
            refusals.append(error)
            if error.status not in _NO_SUCH_ROUTE:  # a chat that works must not excuse it
                break
    try:
        finding = await _embeds(exam)
    except Unanswered as error:
        if error.is_refusal:
            with suppress(Unanswered):
                finding = await _reranks(exam)
                exam.target.role = "reranker"
                return finding
        raise (refusals[0] if error.is_refusal or error.is_fault else error) from None
    exam.target.role = "embedder"
    return finding


async def answers_once(exam: Exam) -> Finding:
    """The one answer that a vendor is asked for."""
    target = exam.target
    embed = partial(
        exam.client.post, target, "v1/embeddings", {"model": target.model, "input": "Hi"}
    )
    try:
        if target.role == "embedder":
            await embed()
        elif target.role == "reranker":
            await _rerank(exam, _TEXTS[:1])
        else:
            await exam.client.ask(target, CHAT, "Hi", {"max_tokens": 1})
    except Unanswered as error:
        if target.role not in ("embedder", "reranker") and _may_only_embed(target, error):
            if error.status not in _NO_SUCH_ROUTE and target.kind != "llamacpp":
                return Finding("fail", str(error), _OF_A_VENDOR)  # it may charge for a fault
            with suppress(Unanswered):
                await embed()
                return Finding("ok", "one embedding")
        if error.is_refusal:
            reason = f"it refused our one request, and --vendors tries others: {error}"
            return Finding("unknown", reason, is_incomplete=True)
        raise
    return Finding("ok", "one request")


async def chats(exam: Exam) -> Finding:
    """The count of a prompt's tokens shows another template, even where the answer is the same."""
    settings = {"max_tokens": _CHAT_TOKENS, "temperature": 0}
    try:
        found = [await exam.client.ask(exam.target, CHAT, x, settings) for x in _CHAT_PROMPTS]
    except Unanswered as error:
        if error.status not in _NO_SUCH_ROUTE:
            raise
        exam.chats = ["a refusal"] * len(_CHAT_PROMPTS)
        return Finding("unknown", f"it takes no chat: {error}")
    texts = [each.text.strip() for each in found]
    if not any(each.text for each in found):
        return Finding("fail", "each of its chat answers is empty")
    exam.chats = [
        shown(text[:_SURE_CHARS])
        + (f" after {each.prompt_tokens} prompt tokens" if each.tokens is not None else "")
        for text, each in zip(texts, found, strict=True)
    ]
    return Finding("ok", f"{shown(_CHAT_PROMPTS[0])} gets {shown(texts[0])}")


async def streams(exam: Exam) -> Finding:
    if not exam.target.streams:
        return Finding("unknown", "its model is not decoupled, so an answer comes in one piece")
    settings = {"max_tokens": _STREAMED_TOKENS, "temperature": 0}
    for _ in range(2):  # a busy machine may join pieces once
        pieces: list[str] = []
        await exam.client.stream(exam.target, exam.route, COUNTING, settings, pieces.append)
        text, whole = "".join(pieces).strip(), exam.texts[0]
        is_alike = text.startswith(whole.rstrip("\ufffd"))
        if is_alike and len(pieces) > 1:
            return Finding("ok", f"{len(pieces)} pieces")
    if not is_alike:
        if (await exam.ask(COUNTING, _SURE_TOKENS)).text.strip() != whole:
            return Finding("unknown", "its greedy answers vary, so there is none to compare with")
        return Finding("fail", f"a stream began {shown(text)}, and a whole answer {shown(whole)}")
    if len(text) < _STREAMED_TOKENS:
        return Finding("unknown", "its answer was too short to tell")
    return Finding("fail", "the whole answer came in one piece")


async def adapters(exam: Exam) -> Finding:
    """A few are enough, and asking for all would have a server load them all."""
    tried = exam.target.adapters[:_TRIED_ADAPTERS]
    for name in tried:
        try:
            await exam.ask(COUNTING, _SURE_TOKENS, model=name)
        except Unanswered as error:
            if not (error.is_fault or error.is_refusal):
                raise
            return Finding("fail", f"for the adapter {name}: {error}")
    return Finding("ok", f"{', '.join(tried)} answered")


async def context(exam: Exam) -> Finding:
    if (limit := exam.target.context_tokens) is None:
        return Finding("unknown", "the gateway does not know its context")
    if limit > MAX_TRIED_CONTEXT:
        return Finding("unknown", f"a context of {limit} tokens is too costly to fill")
    short, longer = [(await exam.ask("a" + _FILLER * n, 1)).prompt_tokens for n in (0, 4)]
    if not (short and longer and longer > short):
        return Finding("unknown", "it does not count a prompt's tokens")
    fillers, ends = (limit - _ROOM_TOKENS - short) * 4 // (longer - short), []
    for count in (fillers, fillers - 3):
        prompt = "a" + _FILLER * count
        answer = await exam.ask(prompt, 2 * _ROOM_TOKENS, ignore_eos=exam.passed("ignore_eos"))
        if answer.finish_reason == "length":
            return Finding("ok", f"an answer that met the end of {limit} tokens said `length`")
        if answer.prompt_tokens and answer.tokens:
            ends.append(answer.prompt_tokens + answer.tokens)
    if len(ends) == 2 and ends[0] == ends[1]:
        return Finding("fail", f"two answers were cut at {ends[0]} of {limit} tokens, with `stop`")
    return Finding("unknown", "its answers may have ended by themselves")


def _may_only_embed(target: Target, error: Unanswered) -> bool:
    """Asked for text, llama.cpp gives 500 for an encoder. A server of unknown kind may be it."""
    is_of_an_encoder = target.kind in ("llamacpp", "OpenAI API") and error.status == 500
    return target.speaks_openai and (error.status in _NO_SUCH_ROUTE or is_of_an_encoder)


async def _writes(exam: Exam) -> Finding:
    found = [await exam.ask(prompt, _SURE_TOKENS) for prompt in _SURE_PROMPTS]
    texts = [each.text.strip() for each in found]
    if not any(each.text for each in found):
        return Finding("fail", "each of its answers is empty")
    exam.texts, counts = texts, [each.tokens for each in found if each.tokens is not None]
    if counts and max(counts) > _SURE_TOKENS:
        limit = Finding("fail", f"it wrote {max(counts)} tokens, where {_SURE_TOKENS} were allowed")
    elif any(each.finish_reason == "length" for each in found):
        limit = Finding("ok")
    else:
        limit = Finding("unknown", "no answer reached the limit")
    exam.findings["max_tokens"] = limit
    return Finding("ok", f"{shown(COUNTING)} goes on {shown(texts[0])}")


async def _embeds(exam: Exam) -> Finding:
    body = {"model": exam.target.model, "input": _TEXTS}
    rows = (await exam.client.post(exam.target, "v1/embeddings", body))["data"]
    vectors = [each["embedding"] for each in sorted(rows, key=lambda row: row.get("index", 0))]
    if len(vectors) != len(_TEXTS) or len(set(map(tuple, vectors))) < len(_TEXTS):
        return Finding("fail", "different texts do not each get a vector of their own")
    exam.vectors = vectors
    return Finding("ok", f"vectors of {len(vectors[0])} numbers")


async def _reranks(exam: Exam) -> Finding:
    scores = await _rerank(exam, _DOCUMENTS)
    if len(scores) != len(_DOCUMENTS) or len(set(scores)) == 1:
        return Finding("fail", "different documents do not each get a score of their own")
    exam.scores = scores
    if scores[0] < max(scores):  # it may be meant for another language
        return Finding("unknown", f"it does not put {shown(_DOCUMENTS[0])} first, as it should")
    return Finding("ok", f"the right one of {len(scores)} documents comes first")


async def _rerank(exam: Exam, documents: Sequence[str]) -> list[float]:
    """The scores, in the documents' order."""
    body = {"model": exam.target.model, "query": _TEXTS[0], "documents": documents}
    results = (await exam.client.post(exam.target, "v1/rerank", body))["results"]
    return [each["relevance_score"] for each in sorted(results, key=lambda row: row["index"])]


async def _classifies(exam: Exam) -> Finding:
    replies = [await exam.client.post(exam.target, "generate", {"text_input": x}) for x in _TEXTS]
    exam.texts = [str(each["intent"]) for each in replies]
    return Finding("ok", f"{shown(_TEXTS[0])} is {shown(exam.texts[0])}")
