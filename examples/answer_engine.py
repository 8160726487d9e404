"""A small answer engine, on the models of Headrace's default config.

    make serve
    .venv/bin/pip install openai
    .venv/bin/python examples/answer_engine.py "Why does the Moon have phases?"

It asks what the user wants, finds passages, orders them, streams an answer from the best, and
suggests what to ask next. The default models are tiny, and their answers show it.
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from openai import OpenAI
from pydantic import BaseModel, Field

PASSAGES = Path(__file__).with_name("passages.txt").read_text(encoding="utf-8").splitlines()
CANDIDATES, SOURCES = 6, 2


class Related(BaseModel):
    """The model can only write what fits this schema."""

    questions: Annotated[
        list[Annotated[str, Field(pattern=r"^[A-Z][A-Za-z0-9 ,'-]{8,80}\?$")]],
        Field(min_length=3, max_length=3),
    ]


class AnswerEngine:
    def __init__(self, url: str, key: str) -> None:
        self._url = url
        self._client = OpenAI(base_url=f"{url}/v1", api_key=key)
        self._vectors = self._embed(PASSAGES)

    def classify(self, text: str) -> str:
        """One of the config's intents. The classifier is on Triton's API."""
        url = f"{self._url}/v2/models/classifier/generate"
        return self._client.post(url, body={"text_input": text}, cast_to=object)["intent"]

    def search(self, question: str) -> list[str]:
        """Embeddings are quick enough for every passage. The reranker reads only the nearest."""
        (asked,) = self._embed([question])
        cosines = [sum(a * b for a, b in zip(asked, each, strict=True)) for each in self._vectors]
        ranked = sorted(zip(cosines, PASSAGES, strict=True), reverse=True)
        nearest = [passage for _, passage in ranked[:CANDIDATES]]
        body = {"model": "rerank", "query": question, "documents": nearest, "top_n": SOURCES}
        results = self._client.post("/rerank", body=body, cast_to=object)["results"]
        return [nearest[each["index"]] for each in results]

    def stream(self, intent: str, text: str) -> Iterator[str]:
        chunks = self._client.chat.completions.create(
            model=intent,
            messages=[{"role": "user", "content": text}],
            temperature=0,
            max_completion_tokens=80,
            stream=True,
        )
        return (chunk.choices[0].delta.content or "" for chunk in chunks)

    def related(self, question: str) -> Related:
        reply = self._client.chat.completions.parse(
            model="related_questions",
            messages=[{"role": "user", "content": f"What else could I ask after: {question}"}],
            response_format=Related,
            temperature=0,
            max_completion_tokens=400,
        )
        return reply.choices[0].message.parsed

    def _embed(self, texts: list[str]) -> list[list[float]]:
        reply = self._client.embeddings.create(model="embed", input=texts)
        return [each.embedding for each in reply.data]


def main() -> None:
    parser = argparse.ArgumentParser(description="Answer a question from a few passages.")
    parser.add_argument("question")
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="the gateway's")
    options = parser.parse_args()
    engine = AnswerEngine(options.url, os.environ.get("HEADRACE_API_KEY", "none"))

    print("Intent:", intent := engine.classify(options.question))
    prompt = options.question
    if intent == "chat":  # a text to correct or to summarize needs no sources
        sources = engine.search(options.question)
        print(*(f"Source: {each}" for each in sources), sep="\n")
        prompt = "\n".join([*sources, f"\nAnswer briefly, from the text above: {prompt}"])

    print("Answer: ", end="")
    for piece in engine.stream(intent, prompt):
        print(piece, end="", flush=True)
    print()
    if intent == "chat":
        print("Related:", engine.related(options.question).model_dump_json())


if __name__ == "__main__":
    main()
