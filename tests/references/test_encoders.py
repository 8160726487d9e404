"""Real embedders and a real reranker, served on Triton, beside sentence-transformers."""

import json
import shutil

import numpy as np
import openai
import pytest
from sentence_transformers import CrossEncoder as TheirReranker
from sentence_transformers import SentenceTransformer
from transformers import AutoTokenizer

from headrace.builders.quality.scores import OWN_TEXTS
from headrace.builders.tables import read_texts
from headrace.core.config.models import Checkpoint, CrossEncoder, EmbeddingModel
from headrace.core.contracts.encoders import Options
from headrace.core.hub import fetch_encoder_settings
from headrace.runtime.encoders.description import describe
from headrace.runtime.encoders.embedder import SentenceEncoder
from headrace.runtime.encoders.reranker import PairScorer
from headrace.runtime.encoders.tokenizing import RowTokenizer
from support import tiny_encoders
from support.models import edit_json
from support.served import headrace, serving

EMBEDDERS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/all-mpnet-base-v2",
)
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

PROSE = read_texts(OWN_TEXTS)
TEXTS = [
    *PROSE[:3],
    "Hi",
    "  Café in ZÜRICH,\n水車小屋 🙂 [SEP] <s> ",
    " ".join(PROSE[:6]),  # past MiniLM's 256 tokens, and within its 512 positions
    " ".join(PROSE),  # past every limit
]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    config = {
        "embedders": {name: {"source": name} for name in EMBEDDERS},
        "rerankers": {RERANKER: {"source": RERANKER}},
    }
    with serving(tmp_path_factory.mktemp("encoders"), config=config) as served:
        yield openai.OpenAI(base_url=f"http://{served.http}/v1", api_key="none")


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embeddings_and_their_usage(client, name):
    reply = client.embeddings.create(model=name, input=TEXTS, extra_body={"truncate": True})
    ours, theirs = np.array([each.embedding for each in reply.data]), SentenceTransformer(name)
    difference = np.abs(ours - theirs.encode(TEXTS, batch_size=1)).max()
    print(f"{name} differs by at most {difference:.1e}")
    assert difference < 1e-5
    assert reply.usage.prompt_tokens == theirs.preprocess(TEXTS)["attention_mask"].sum()


@pytest.mark.parametrize("query", ["How does a ferry cross the river?", TEXTS[5]], ids=len)
def test_scores_their_order_and_their_usage(client, query):
    body = {"model": RERANKER, "query": query, "documents": TEXTS}
    reply, theirs = client.post("/rerank", body=body, cast_to=object), TheirReranker(RERANKER)
    ours, expected = reply["results"], theirs.rank(query, TEXTS, batch_size=1)
    assert [each["index"] for each in ours] == [each["corpus_id"] for each in expected]
    pairs = zip(ours, expected, strict=True)
    difference = max(abs(one["relevance_score"] - other["score"]) for one, other in pairs)
    print(f"{RERANKER} differs by at most {difference:.1e}")
    assert difference < 1e-4
    mask = theirs.preprocess([(query, each) for each in TEXTS])["attention_mask"]
    assert reply["usage"]["total_tokens"] == mask.sum()


DECODER = {"num_key_value_heads": 1, "head_dim": 8}
SLIDING = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
ROBERTA = {"pad_token_id": 0, "max_position_embeddings": 41}
MODERN = {"pad_token_id": 0, "local_attention": 8, "reference_compile": False}
ARCHITECTURES = {
    "DistilBertModel": {},
    "Gemma3TextModel": DECODER | SLIDING | {"use_bidirectional_attention": True},
    "ModernBertModel": MODERN,
    "Qwen3Model": DECODER,
    "T5EncoderModel": {"d_ff": 24, "d_kv": 8},
    "XLMRobertaModel": ROBERTA,
    "DebertaV2ForSequenceClassification": {"relative_attention": True, "pooler_hidden_size": 16},
    "ElectraForSequenceClassification": {"embedding_size": 8},
    "ModernBertForSequenceClassification": MODERN,
    "Qwen3ForSequenceClassification": DECODER | {"pad_token_id": 0},
    "XLMRobertaForSequenceClassification": ROBERTA,
}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_tiny_model_of_each_architecture_is_exported(tmp_path, architecture):
    folder, texts, cut = tmp_path / "model", tiny_encoders.TEXTS, Options(truncate=True)
    inputs = ["input_ids", "attention_mask"]
    tiny_encoders.write_wordpiece(folder, model_max_length=40, model_input_names=inputs)
    tiny_encoders.write_transformer(
        folder, architecture, num_labels=1, **ARCHITECTURES[architecture]
    )
    if architecture.endswith("Model"):
        tiny_encoders.publish(folder, tiny_encoders.pooling("mean_tokens", "lasttoken"))
        theirs = SentenceTransformer(str(folder)).encode(texts, batch_size=1)
        source = str(tiny_encoders.with_graph(folder))
        ours = SentenceEncoder(EmbeddingModel(source=source)).embed(texts, cut)
    else:
        theirs = TheirReranker(str(folder)).predict([("mill", x) for x in texts], batch_size=1)
        source = str(tiny_encoders.with_graph(folder))
        ours = PairScorer(CrossEncoder(source=source)).score("mill", texts, cut)
    np.testing.assert_allclose(ours, theirs, atol=2e-5)


def test_real_reranker_and_embedder_are_exported_pass_the_gate_and_are_probed(tmp_path):
    config = {
        "rerankers": {"r": {"source": RERANKER}},
        "embedders": {"e": {"source": EMBEDDERS[0]}},
    }
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    result = headrace("build", "-c", tmp_path / "config.yaml", "--json")
    assert result.returncode == 0, result.stderr
    (pool,) = json.loads(result.stdout)["pools"]
    print(pool["scores"])
    assert (pool["ran"], pool["forced"]) == (["export", "export", "assemble"], {})


@pytest.mark.parametrize(
    ("source", "settings"),
    [("FacebookAI/roberta-base", {"add_prefix_space": True}), ("FacebookAI/xlm-roberta-base", {})],
)
def test_rows_of_other_kinds_of_tokenizer(tmp_path, source, settings):
    folder = shutil.copytree(fetch_encoder_settings(Checkpoint(source=source)), tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", **settings)
    ours, theirs = RowTokenizer(describe(folder, source)), AutoTokenizer.from_pretrained(folder)
    texts, cut = [*TEXTS, " ".join(PROSE * 3)], Options(truncate=True)
    assert [x.ids for x in ours.of_texts(texts, cut)] == theirs(texts, truncation=True).input_ids
    pairs = theirs(["A ferry?"] * len(texts), texts, truncation=True, return_token_type_ids=True)
    rows = ours.of_pairs("A ferry?", texts, cut)
    assert ([x.ids for x in rows], [x.types for x in rows]) == (
        pairs.input_ids,
        pairs.token_type_ids,
    )
