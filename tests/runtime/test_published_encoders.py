"""Tiny embedders and rerankers of each kind, beside sentence-transformers on the same folder."""

import json
import shutil
from random import Random

import huggingface_hub
import numpy as np
import onnx
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder as TheirReranker
from sentence_transformers import SentenceTransformer

from headrace.core.config.models import Classifier, CrossEncoder, EmbeddingModel
from headrace.core.contracts.encoders import NO_OPTIONS, Options
from headrace.core.errors import InvalidRequest, PromptTooLong, SetupError
from headrace.core.text.tokenizer import Tokenizer
from headrace.runtime.classifier import fit_head, load_classifier
from headrace.runtime.encoders import export as exporting
from headrace.runtime.encoders.description import describe
from headrace.runtime.encoders.embedder import SentenceEncoder
from headrace.runtime.encoders.reranker import PairScorer
from headrace.runtime.encoders.tokenizing import RowTokenizer
from support.models import edit_json, write_sentencepiece_model
from support.tiny_encoders import (
    NORMALIZE,
    POSITIONS,
    TEXTS,
    WIDTH,
    dense,
    pooling,
    publish,
    with_graph,
    write_transformer,
)

CUT = Options(truncate=True)
MEAN = pooling("mean_tokens")
PROMPTS = {"prompts": {"query": "query: ", "document": "find the "}}
QUERY = "The mill turns"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    with_graph(write_transformer(folder / "bert"))
    with_graph(write_transformer(folder / "cross", "BertForSequenceClassification", num_labels=1))
    return folder


@pytest.fixture
def bert(originals, tmp_path):
    return shutil.copytree(originals / "bert", tmp_path / "bert")


@pytest.fixture
def cross(originals, tmp_path):
    return shutil.copytree(originals / "cross", tmp_path / "cross")


@pytest.fixture(autouse=True)
def exports(tmp_path, monkeypatch):
    (folder := tmp_path / "exports").mkdir()
    monkeypatch.setattr(huggingface_hub, "cached_assets_path", lambda *_: folder)
    return folder


def embedder(folder, **settings):
    return SentenceEncoder(EmbeddingModel(source=str(folder), **settings))


def reranker(folder, **settings):
    return PairScorer(CrossEncoder(source=str(folder), **settings))


def their_vectors(folder, texts=TEXTS, **options):
    """One at a time, since with padding on the left, a batch changes their answers."""
    return SentenceTransformer(str(folder)).encode(texts, batch_size=1, **options)


def their_scores(folder, query=QUERY, **options):
    pairs = [(query, each) for each in [*TEXTS, ""]]
    return TheirReranker(str(folder)).predict(pairs, batch_size=1, **options)


def assert_close(ours, theirs):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=1e-4)


def without_prompt(*flags):
    return [pooling(*flags, include_prompt=False)]


WITH_PROMPT = {"model": PROMPTS | {"default_prompt_name": "document"}}
PUBLISHED = {
    "cls": ([pooling("cls_token"), NORMALIZE], {}),
    "mean, not normalized": ([MEAN], {}),
    "max": ([pooling("max_tokens")], {}),
    "mean by the root of the length": ([pooling("mean_sqrt_len_tokens")], {}),
    "weighted": ([pooling("weightedmean_tokens")], {}),
    "last token": ([pooling("lasttoken")], {}),
    "several flags": ([pooling("lasttoken", "mean_tokens", "cls_token", "max_tokens")], {}),
    "several by name": ([pooling(pooling_mode=["mean", "cls"]), NORMALIZE], {}),
    "default prompt": ([MEAN], WITH_PROMPT),
    "prompt left out of the mean": (without_prompt("mean_tokens", "max_tokens"), WITH_PROMPT),
    "prompt left out of the rest": (
        without_prompt("cls_token", "weightedmean_tokens"),
        WITH_PROMPT,
    ),
    "dense": ([MEAN, dense(WIDTH, 8), dense(8, 6, "Identity", bias=False), NORMALIZE], {}),
    "activations": ([MEAN, *(dense(WIDTH, WIDTH, x) for x in ("GELU", "SiLU", "ReLU"))], {}),
    "layer norm": ([MEAN, ("Dropout", {"dropout": 0.5}), ("LayerNorm", {"dimension": WIDTH})], {}),
    "max_seq_length": ([MEAN], {"transformer": {"max_seq_length": 7}}),
    "do_lower_case": ([MEAN], {"transformer": {"do_lower_case": True}}),
    "tokenizer_args": (
        [MEAN],
        {"transformer": {"tokenizer_args": {"model_max_length": 6, "truncation_side": "left"}}},
    ),
    "truncate_dim": ([MEAN, NORMALIZE], {"model": {"truncate_dim": 5}}),
}


@pytest.mark.parametrize("case", PUBLISHED)
def test_embedder_gives_the_vectors_of_sentence_transformers(bert, case):
    modules, files = PUBLISHED[case]
    publish(bert, *modules, **files)
    assert_close(embedder(bert).embed(TEXTS, CUT), their_vectors(bert))


def test_folder_that_this_sentence_transformers_saves_is_read(bert, tmp_path):
    publish(bert, pooling("cls_token"), dense(WIDTH, 8), NORMALIZE, **WITH_PROMPT)
    SentenceTransformer(str(bert)).save(str(saved := tmp_path / "saved"), create_model_card=False)
    shutil.copytree(bert / "onnx", saved / "onnx")
    assert_close(embedder(saved).embed(TEXTS, CUT), their_vectors(bert))


@pytest.mark.parametrize(
    "settings",
    [
        {"truncation_side": "left", "model_max_length": 9},
        {"padding_side": "left"},
        {"do_lower_case": True},
        {"strip_accents": True, "tokenize_chinese_chars": False},
    ],
    ids=str,
)
def test_tokenizer_config_overrules_tokenizer_json(bert, settings):
    edit_json(
        publish(bert, pooling("lasttoken", "mean_tokens")) / "tokenizer_config.json", **settings
    )
    assert_close(embedder(bert).embed(TEXTS, CUT), their_vectors(bert))


def test_decoder_with_no_onnx_file_is_exported_once_and_read_at_its_end_token(tmp_path, exports):
    (folder := tmp_path / "decoder").mkdir()
    write_sentencepiece_model(folder)
    sizes = {"num_key_value_heads": 1, "head_dim": 8, "sliding_window": 9}
    write_transformer(folder, "MistralModel", **sizes)
    flags = {"add_eos_token": True, "padding_side": "left", "pad_token": "<unk>", "legacy": False}
    edit_json(
        folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", bos_token="<s>", **flags
    )
    publish(folder, pooling("lasttoken"), NORMALIZE)
    assert_close(embedder(folder).embed(TEXTS, CUT), their_vectors(folder))
    (graph,) = exports.glob("*/onnx/model.onnx")
    written = graph.stat().st_mtime_ns
    embedder(folder)
    assert [each.stat().st_mtime_ns for each in exports.glob("*/onnx/*")] == [written]


def test_fine_tune_saved_over_a_folder_is_served_whatever_the_files_dates(bert, exports):
    embedder(publish(bert, MEAN))
    assert not any(exports.iterdir())
    tensors = load_file(path := bert / "model.safetensors")
    tensors["encoder.layer.1.attention.self.value.weight"][3, 5] += 1
    save_file(tensors, path, {"format": "pt"})
    (bert / "onnx/model.onnx").touch()
    assert_close(embedder(bert).embed(TEXTS, CUT), their_vectors(bert))


def test_older_folder_with_no_tokenizer_json_is_exported(bert):
    (publish(bert, MEAN) / "tokenizer.json").unlink()
    shutil.rmtree(bert / "onnx")
    assert_close(embedder(bert).embed(TEXTS, CUT), their_vectors(bert))


@pytest.mark.parametrize("kind", ["GPTNeoXTokenizer", "LlamaTokenizer"])
def test_end_token_is_added_by_each_class_that_follows_the_flag(bert, kind):
    stated = {"tokenizer_class": kind, "add_bos_token": False, "add_eos_token": True}
    edit_json(bert / "tokenizer_config.json", **stated, eos_token="[MASK]")
    (row,) = RowTokenizer(describe(bert, "")).of_texts(["mill"], CUT)
    assert row.ids == transformers.AutoTokenizer.from_pretrained(bert)("mill").input_ids == [6, 4]


def test_request_chooses_its_prompt_length_and_dimensions(bert):
    publish(bert, *without_prompt("mean_tokens"), NORMALIZE, **WITH_PROMPT)
    ours, theirs = embedder(bert), SentenceTransformer(str(bert))
    options = Options(truncate_prompt_tokens=9, prompt_name="query", dimensions=4)
    theirs.max_seq_length = 9
    expected = theirs.encode(TEXTS, prompt_name="query", truncate_dim=4, normalize_embeddings=True)
    assert_close(ours.embed(TEXTS, options), expected)
    for options, refusal in {
        Options(prompt_name="qury"): "no prompt 'qury'; did you mean 'query'",
        Options(dimensions=WIDTH + 1): "dimensions is 17, and the model has 16",
        Options(truncate_prompt_tokens=2): "is 2; this model takes 3 to 40",
        Options(truncate_prompt_tokens=41): "is 41; this model takes 3 to 40",
    }.items():
        with pytest.raises(InvalidRequest, match=refusal):
            ours.embed(["mill"], options)


def test_config_overrules_the_folder(bert):
    plain = embedder(bert).embed(TEXTS, CUT)
    assert_close(plain, their_vectors(bert, normalize_embeddings=True))
    raw = their_vectors(bert)
    publish(bert, pooling("cls_token"), NORMALIZE)
    assert_close(embedder(bert, pooling="mean", truncate=True).embed(TEXTS, NO_OPTIONS), plain)
    assert_close(embedder(bert, pooling="mean", normalize=False).embed(TEXTS, CUT), raw)
    shutil.rmtree(bert / "1_Pooling"), shutil.rmtree(bert / "2_Normalize")
    assert_close(embedder(publish(bert, MEAN), normalize=True).embed(TEXTS, CUT), plain)


def test_text_past_the_stated_length_is_named_by_its_index(bert):
    ours = embedder(publish(bert, MEAN, transformer={"max_seq_length": 8}), truncate=True)
    texts, whole = ["mill " * 6, "mill " * 7], Options(truncate=False)
    assert [len(row.ids) for row in ours.tokenize(texts, NO_OPTIONS)] == [8, 8]
    with pytest.raises(PromptTooLong, match="at index 65: it has 9 tokens, and the model takes 8"):
        ours.tokenize(texts, whole, first_index=64)


def test_huge_text_is_read_only_as_far_as_the_model_takes_it(bert, monkeypatch):
    ours, encode, read = embedder(bert), Tokenizer.encode, []
    monkeypatch.setattr(
        Tokenizer, "encode", lambda x, text: read.append(len(text)) or encode(x, text)
    )
    short, huge = "mill " * 99, " " * 9000 + "mill " * 1_000_000
    assert ours.tokenize([huge], CUT) == ours.tokenize([short], CUT)
    with pytest.raises(PromptTooLong, match="more than 40 tokens"):
        ours.tokenize([huge], NO_OPTIONS)
    assert sum(read) < 100_000
    for blank in ("a" * 7_000_000, " " * 7_000_000 + "mill"):
        read.clear()
        with pytest.raises(PromptTooLong, match=r"index 1: .* 32768 characters"):
            ours.tokenize(["mill", blank], CUT)
        assert sum(read) < 100_000


IDENTITY = "torch.nn.modules.linear.Identity"


@pytest.mark.parametrize(
    "stated",
    [
        {},
        {"sbert_ce_default_activation_function": IDENTITY},
        {"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}},
    ],
    ids=str,
)
def test_reranker_gives_the_scores_of_sentence_transformers(cross, stated):
    edit_json(cross / "config.json", **stated)
    for query in (QUERY, TEXTS[-1]):
        ours = reranker(cross).score(query, [*TEXTS, ""], NO_OPTIONS)
        assert_close(ours, their_scores(cross, query))


def test_reranker_that_this_sentence_transformers_saves_is_read(cross, tmp_path):
    settings = PROMPTS | {"default_prompt_name": "query", "activation_fn": torch.nn.Identity()}
    TheirReranker(str(cross), max_length=20, **settings).save(str(saved := tmp_path / "saved"))
    shutil.copytree(cross / "onnx", saved / "onnx")
    ours, documents = reranker(saved), [*TEXTS, ""]
    assert_close(ours.score(QUERY, documents, NO_OPTIONS), their_scores(saved))
    chosen = ours.score(QUERY, documents, Options(prompt_name="document"))
    assert_close(chosen, their_scores(saved, prompt_name="document"))


def test_reranker_that_pools_and_then_scores_is_read(bert):
    head = dense(WIDTH, 1, "Identity", module_output_name="scores")
    publish(bert, pooling("cls_token"), head, model={"model_type": "CrossEncoder"})
    assert_close(reranker(bert).score(QUERY, [*TEXTS, ""], NO_OPTIONS), their_scores(bert))


@pytest.mark.parametrize("side", ["left", "right"])
def test_pairs_are_cut_as_transformers_cuts_them(cross, side):
    edit_json(cross / "tokenizer_config.json", truncation_side=side)
    ours, theirs = (
        RowTokenizer(describe(cross, "")),
        transformers.AutoTokenizer.from_pretrained(cross),
    )
    random = Random(0)
    for _ in range(300):
        query, document = (" ".join(random.choices("abc", k=random.randint(1, 30))) for _ in "qd")
        most = random.randint(5, POSITIONS)
        (row,) = ours.of_pairs(query, [document], Options(truncate_prompt_tokens=most))
        expected = theirs(query, document, truncation="longest_first", max_length=most)
        assert (row.ids, row.types) == (expected["input_ids"], expected["token_type_ids"])


def test_documents_are_cut_or_refused_as_the_request_says(cross):
    ours = reranker(cross, truncate=False)
    with pytest.raises(PromptTooLong, match="at index 4: it has 96 tokens"):
        ours.score(QUERY, TEXTS, NO_OPTIONS)
    cut = ours.score(QUERY, TEXTS[-1:], Options(max_tokens_per_doc=2))
    assert_close(cut, ours.score(QUERY, ["the mill"], NO_OPTIONS))


def named(architecture, **settings):
    return lambda x: edit_json(x / "config.json", architectures=[architecture], **settings)


def stating(*modules, **files):
    return lambda folder: publish(folder, *modules or [MEAN], **files)


def with_module_path(folder):
    text = (publish(folder, MEAN) / "modules.json").read_text()
    (folder / "modules.json").write_text(text.replace("1_Pooling", "../elsewhere"))


REFUSED = {
    "goes under `rerankers`": named("BertForSequenceClassification"),
    "gives scores and no embedding": stating(model={"model_type": "CrossEncoder"}),
    "BertForTokenClassification, which gives no embedding": named("BertForTokenClassification"),
    "Wav2Vec2ForCTC, which gives no embedding": named("Wav2Vec2ForCTC"),
    "LlamaForCausalLM, which writes text": named("LlamaForCausalLM"),
    "model_type is 'SparseEncoder'": stating(model={"model_type": "SparseEncoder"}),
    "models.CNN is not supported": stating(("CNN", None), MEAN),
    "models.Router is not supported": stating(MEAN, ("Router", None)),
    "has no Pooling module": publish,
    "pooling_mode is 'median'": stating(pooling(pooling_mode="median")),
    "pooling_mode_median is not supported": stating(pooling("median")),
    "activation torch.nn.Mish is not": stating(MEAN, dense(WIDTH, 4, "Mish")),
    "module_input_name is 'token_embeddings'": stating(
        MEAN, dense(WIDTH, 4, module_input_name="token_embeddings")
    ),
    "sizes of the modules": stating(MEAN, dense(WIDTH + 1, 4)),
    "default_prompt_name is none of": stating(model={"default_prompt_name": "query"}),
    "max_seq_length is 0": stating(transformer={"max_seq_length": 0}),
    "transformer_task is 'fill-mask'": stating(transformer={"transformer_task": "fill-mask"}),
    "modality_config.message is not": stating(transformer={"modality_config": {"message": {}}}),
    "processing_kwargs.text is not": stating(transformer={"processing_kwargs": {"text": {}}}),
    "config_args.is_decoder is not": stating(transformer={"config_args": {"is_decoder": True}}),
    "tokenizer_name_or_path is not": stating(transformer={"tokenizer_name_or_path": "a/b"}),
    "'../elsewhere' is not supported": with_module_path,
    "to embed them as they are": lambda folder: (folder / "chat_template.jinja").write_text("x"),
    "has split_special_tokens": lambda folder: edit_json(
        folder / "tokenizer_config.json", split_special_tokens=True
    ),
    "merge the adapter": lambda folder: (folder / "adapter_config.json").write_text("{}"),
    "not a state for each token": named("BertForMaskedLM", hidden_size=WIDTH + 1),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_an_embedder_cannot_honour_is_refused_by_name(bert, cause):
    REFUSED[cause](bert)
    with pytest.raises(SetupError, match=cause):
        embedder(bert)


REFUSED_AS_RERANKER = {
    "a sentence encoder goes under `embedders`": named("BertModel"),
    "of 2 labels": named("BertForSequenceClassification", id2label={"0": "no", "1": "yes"}),
    "built on an LLM with vLLM": named("Qwen3ForCausalLM"),
    "activation mine.Squash is not": lambda folder: edit_json(
        folder / "config.json", sbert_ce_default_activation_function="mine.Squash"
    ),
    "with a chat_template": lambda folder: (folder / "chat_template.jinja").write_text("{{ x }}"),
}


@pytest.mark.parametrize("cause", REFUSED_AS_RERANKER)
def test_what_a_reranker_cannot_honour_is_refused_by_name(cross, cause):
    REFUSED_AS_RERANKER[cause](cross)
    with pytest.raises(SetupError, match=cause):
        reranker(cross)


def test_graph_of_the_wrong_kind_is_refused_whatever_its_config_says(bert, cross):
    with pytest.raises(SetupError, match="goes under `rerankers`"):
        load_classifier(Classifier(source=str(cross)), {"a": ["mill"], "b": ["river"]}, "a")
    named("BertModel")(cross)
    with pytest.raises(SetupError, match=r"gives logits of the shape \[1\], not a state"):
        embedder(cross)
    named("BertForSequenceClassification", num_labels=1)(bert)
    with pytest.raises(SetupError, match="not logits"):
        reranker(bert)


def test_head_of_the_first_release_still_gets_the_vectors_that_it_was_trained_on(bert):
    """That release took the mean of the transformer's states, whatever the folder said."""
    texts, labels = TEXTS[:4], ["a", "b", "c", "d"]
    head = fit_head(their_vectors(bert, texts, normalize_embeddings=True), labels)
    stored = head.model_dump(exclude={"as_published"})
    (path := bert / "head.json").write_text(json.dumps(stored | {"threshold": 0}))
    settings = Classifier(source=str(bert), head=str(path))
    before = load_classifier(settings, {}, "a").classify(texts)
    assert [each.intent for each in before] == labels
    publish(bert, pooling("cls_token"), ("CNN", None), **WITH_PROMPT)
    assert load_classifier(settings, {}, "a").classify(texts) == before
    long = ["river " * 60 + "wheel " * 60]
    before += load_classifier(settings, {}, "a").classify(long)
    cut = {"direction": "Left", "max_length": 9, "strategy": "LongestFirst", "stride": 0}
    edit_json(bert / "tokenizer.json", truncation=cut)
    edit_json(bert / "tokenizer_config.json", additional_special_tokens=["e"])
    after = load_classifier(settings, {}, "a")
    assert after.classify(texts) + after.classify(long) == before


def test_export_that_differs_from_its_source_is_refused(bert, tmp_path, monkeypatch):
    write = exporting._write

    def write_another(network, path):
        write(network, path)
        network.transformer.embeddings.position_embeddings.weight[POSITIONS - 1, 0] += 1

    monkeypatch.setattr(exporting, "_write", write_another)
    with pytest.raises(SetupError, match="differs from its source by"):
        exporting.export(bert, "bert", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_export_too_large_for_one_file_keeps_its_weights_in_a_second(bert, tmp_path, monkeypatch):
    """Past 2 GB, torch writes a file for each tensor."""
    write = torch.onnx.export

    def write_apart(network, inputs, path, **options):
        write(network, inputs, path, **options)
        onnx.save(onnx.load(path), path, save_as_external_data=True, all_tensors_to_one_file=False)

    monkeypatch.setattr(torch.onnx, "export", write_apart)
    exporting.export(bert, "bert", out := tmp_path / "out")
    assert {each.name for each in (out / "onnx").iterdir()} == {"model.onnx", "model.onnx_data"}
    assert_close(embedder(out).embed(TEXTS, CUT), embedder(bert).embed(TEXTS, CUT))


def test_source_that_lacks_a_tensor_or_needs_its_own_code_is_not_exported(cross, tmp_path):
    tensors = load_file(cross / "model.safetensors")
    del tensors["classifier.weight"]
    save_file(tensors, cross / "model.safetensors", {"format": "pt"})
    with pytest.raises(SetupError, match=r"lacks the tensor classifier\.weight"):
        exporting.export(cross, "cross", tmp_path / "out")
    edit_json(cross / "config.json", auto_map={"AutoModel": "mine.Model"})
    with pytest.raises(SetupError, match="auto_map"):
        exporting.export(cross, "cross", tmp_path / "out")
