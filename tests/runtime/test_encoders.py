import numpy as np
import pytest

from headrace.control.config_file import load_config
from headrace.core.contracts.encoders import NO_OPTIONS
from headrace.core.errors import InvalidRequest
from headrace.runtime.classifier import IntentClassifier, fit_examples
from headrace.runtime.encoders.embedder import SentenceEncoder

CONFIG = load_config()

# Model-labelled, and not among the config's examples.
HELD_OUT = {
    "You have an issues.": "grammar",
    "She don't has no time for he.": "grammar",
    "What is the capital of France?": "chat",
    "How do airplanes stay in the air?": "chat",
    "Summarize: The bridge closed in May after cracks were found in it.": "summarize",
    "Suggest related questions about volcanoes.": "related_questions",
}


@pytest.fixture(scope="module")
def encoder():
    return SentenceEncoder(CONFIG.classifier)


def classifier(encoder, examples, default, threshold=None):
    return IntentClassifier(encoder, fit_examples(encoder, examples), default, threshold)


def test_unseen_texts_get_their_intents(encoder):
    verdicts = classifier(encoder, CONFIG.examples, "chat").classify(list(HELD_OUT))
    assert [verdict.intent for verdict in verdicts] == list(HELD_OUT.values())


def test_doubt_gives_the_default_intent(encoder):
    doubter = classifier(encoder, CONFIG.examples, "summarize", threshold=0.999)
    assert {each.intent for each in doubter.classify(list(HELD_OUT))} == {"summarize"}


def test_two_intents_are_told_apart(encoder):
    examples = {"food": ["pizza", "soup"], "weather": ["rain", "snow"]}
    verdicts = classifier(encoder, examples, "food").classify(["hail", "pasta"])
    assert [verdict.intent for verdict in verdicts] == ["weather", "food"]


def test_embedding_does_not_depend_on_its_batch(encoder):
    texts = ["a much longer text " * 9, "short", "a little longer", "a little shorter too"]
    alone = np.concatenate([encoder.embed([text], NO_OPTIONS) for text in texts])
    np.testing.assert_allclose(encoder.embed(texts, NO_OPTIONS), alone, atol=1e-5)


def test_text_too_long_to_embed_is_refused_not_cut(encoder):
    with pytest.raises(InvalidRequest, match="602 tokens"):
        encoder.embed(["word " * 600], NO_OPTIONS)
