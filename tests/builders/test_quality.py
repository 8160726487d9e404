import json
import math
from random import Random

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from headrace.builders.quality import encoders
from headrace.builders.quality.evaluation import Evaluation
from headrace.builders.quality.forward import Scorer
from headrace.builders.quality.grammar import GrammarSet
from headrace.builders.quality.intervals import Estimate
from headrace.builders.quality.report import (
    bits_per_byte,
    judge,
    judge_beside,
    judge_build,
    text_measures,
)
from headrace.builders.quality.scores import OWN_TEXTS
from headrace.builders.quality.search import blocks_to_keep
from headrace.builders.quantize import quantize
from headrace.core.config.engines import Gate, Quantization
from headrace.core.config.models import Encoder
from headrace.core.config.schema import Intent
from headrace.core.errors import ConfigError
from headrace.core.text.codec import TextCodec
from support.models import ENCODER
from support.text_models import write_family
from support.tiny_models import write_tiny_llm

WINDOWS = [Random(seed).choices(range(290), k=20 + 9 * seed) for seed in range(6)]


@pytest.fixture
def source(tmp_path):
    return write_tiny_llm(tmp_path / "source")


def damage(folder, name, factor):
    tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    tensors[name] *= factor
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def log_probabilities(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    rows = [model(torch.tensor([window])).logits[0, :-1] for window in WINDOWS]
    return torch.cat(rows).detach().log_softmax(-1)


def test_measures_equal_those_worked_out_with_transformers(tmp_path, source):
    other = write_tiny_llm(tmp_path / "other")
    damage(other, "model.layers.1.mlp.down_proj.weight", 1.3)
    baseline = Scorer(source, WINDOWS).score()
    found = text_measures(Scorer(other, WINDOWS).score(baseline), baseline)

    theirs, ours = log_probabilities(source), log_probabilities(other)
    targets = torch.tensor([token for window in WINDOWS for token in window[1:]])
    perplexity = torch.nn.functional.nll_loss(ours, targets).exp()
    assert found["perplexity"].value == pytest.approx(perplexity.item(), rel=1e-4)
    assert found["agreement"].value == pytest.approx(
        (ours.argmax(1) == theirs.argmax(1)).float().mean().item()
    )
    exact_kl = (theirs.exp() * (theirs - ours)).sum(1).mean()
    assert 0.85 * exact_kl < found["kl"].value <= exact_kl  # the unlikeliest tokens count as one
    assert all(each.low <= each.value <= each.high for each in found.values())


def test_search_finds_the_blocks_that_do_the_harm(tmp_path, source):
    quantize(source, out := tmp_path / "fp8", Quantization(), iter)
    damage(out, "model.layers.0.mlp.up_proj.weight_scale", 3)
    damage(out, "model.layers.1.self_attn.o_proj.weight_scale", 9)
    gate = Gate(min_agreement=0.6, max_perplexity_ratio=1.2)
    kept = blocks_to_keep(out, source, Scorer(source, WINDOWS).score(), gate, print)
    assert kept == ["model.layers.0.mlp", "model.layers.1.self_attn"]


def test_search_keeps_what_only_the_grammar_set_needs(tmp_path, source):
    quantize(source, out := tmp_path / "fp8", Quantization(), iter)
    damage(out, "model.layers.1.self_attn.o_proj.weight_scale", 9)

    def on_grammar(folder, baseline):
        drop = 10 * text_measures(Scorer(folder, WINDOWS).score(baseline), baseline)["kl"].value
        return {"gleu_drop": Estimate(drop, drop, drop)}

    lenient = Gate(min_agreement=0, max_perplexity_ratio=99, max_kl=99, max_gleu_drop=1)
    baseline = Scorer(source, WINDOWS).score()
    assert blocks_to_keep(out, source, baseline, lenient, print) == []
    kept = blocks_to_keep(out, source, baseline, lenient, print, on_grammar)
    assert kept == ["model.layers.1.self_attn"]


def test_fp8_with_scales_per_block_is_scored_like_its_original(tmp_path):
    folder = write_tiny_llm(tmp_path / "model", intermediate_size=160)
    original = Scorer(folder, WINDOWS).score()
    tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    name, scales = "model.layers.0.mlp.up_proj.weight", torch.tensor([[0.01], [0.04]])
    scaled = tensors[name] / torch.cat([scales[:1].expand(128, 1), scales[1:].expand(32, 1)])
    tensors |= {name: scaled.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps(config))
    assert 0 < text_measures(Scorer(folder, WINDOWS).score(original), original)["kl"].value < 0.01


def test_loss_is_counted_for_each_byte_that_was_predicted(source):
    tokenizer = TextCodec(source).tokenizer
    scores = Scorer(source, [tokenizer.encode("the café")]).score()
    bits = scores.surprise.sum() / math.log(2)
    assert bits_per_byte(scores, tokenizer).value == pytest.approx(bits / len(" café".encode()))


def test_corrections_are_asked_for_without_reasoning_or_the_files_settings(tmp_path):
    (tmp_path / "grammar.csv").write_text("source,reference\nthe a,the\n")
    (write_family(tmp_path, "qwen3") / "generation_config.json").write_text('{"num_beams": 4}')
    codec = TextCodec(tmp_path)

    def generate(requests):
        assert codec.tokenizer.decode(requests[0].prompt).endswith("</think>\n\n")
        return [codec.tokenizer.encode("the")]

    grammar = GrammarSet.read(tmp_path / "grammar.csv", Intent(model="m", reasoning=True))
    assert grammar.correct(codec, generate) == ["the"]


def test_saved_baseline_serves_only_for_the_same_texts(tmp_path, source):
    (tmp_path / "grammar.csv").write_text("source,reference\nthe a,the\nthe a,a\na a,a\n")
    grammar = GrammarSet.read(tmp_path / "grammar.csv", Intent(model="m"))
    evaluation = Evaluation(TextCodec(source), OWN_TEXTS, grammar, print)
    evaluation.baseline(str(source)).save(saved := tmp_path / "scores.npz")
    baseline = evaluation.baseline(str(saved))
    measures = evaluation.measures(evaluation.score(source, "again", baseline), baseline)
    assert measures["agreement"] == Estimate(1, 1, 1)
    assert measures["gleu_drop"] == Estimate(0, 0, 0)
    assert grammar.references == [["the", "a"], ["a"]]

    (tmp_path / "other.txt").write_text("the other text")
    with pytest.raises(ConfigError, match="other texts"):
        Evaluation(TextCodec(source), tmp_path / "other.txt", None, print).baseline(str(saved))


@pytest.mark.parametrize(
    ("values", "failed"),
    [
        ({"perplexity": 900, "agreement": 0.9, "kl": 0.02}, []),
        ({"perplexity": 900, "accuracy": 0.4}, ["perplexity"]),
        ({"agreement": 0.5, "kl": math.nan, "gleu_drop": 4}, ["kl", "agreement", "gleu_drop"]),
    ],
)
def test_gate(values, failed):
    measures = {name: Estimate(*np.full(3, value)) for name, value in values.items()}
    assert [each.split()[0] for each in judge(measures, Gate()).failures] == failed


@pytest.mark.parametrize(
    ("gate", "has_original", "passed"),
    [
        (Gate(), True, False),
        (Gate(texts="own.txt"), True, True),
        (Gate(texts="own.txt"), False, False),
        (Gate(texts="own.txt", max_perplexity=60), True, False),
    ],
)
def test_floors_allow_for_hard_texts_of_the_users_own(gate, has_original, passed):
    measures = {"perplexity": Estimate(200, 190, 210)}
    assert judge_build(measures, gate, has_original=has_original).passed == passed


@pytest.mark.parametrize(
    ("ours", "failed"),
    [
        ({"bits_per_byte": 1.1}, []),
        ({"bits_per_byte": 1.3}, ["loss_ratio"]),
        ({"bits_per_byte": math.nan}, ["loss_ratio"]),
        ({"bits_per_byte": 1.3, "gleu": 50}, []),
        ({"bits_per_byte": 1.3, "gleu": 44}, ["loss_ratio"]),
        ({"bits_per_byte": 0.9, "gleu": 35}, ["gleu_drop"]),
    ],
)
def test_build_beside_what_is_live(ours, failed):
    measures = {name: Estimate(x, 0.9 * x, 1.1 * x) for name, x in ours.items()}
    report = judge_beside(measures, {"bits_per_byte": 1.0, "gleu": 40}, Gate())
    assert [each.split()[0] for each in report.failures] == failed


def test_encoder_must_tell_texts_apart_and_keep_the_live_ones_vectors():
    vectors = encoders.embed_halves(Encoder(source=ENCODER))
    assert encoders.judge_alone(vectors).passed
    assert encoders.judge_beside(vectors, vectors).passed
    for broken in (np.ones_like(vectors), vectors * np.nan):
        assert not encoders.judge_alone(broken).passed
    for other in (vectors[..., ::-1], vectors[..., :64]):
        assert "stored vectors would not match" in encoders.judge_beside(vectors, other).failures[0]
