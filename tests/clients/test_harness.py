"""lm-evaluation-harness scores a task alike through the gateway and with transformers."""

import json

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

QUESTIONS = [
    ("The capital of France is", ["Paris", "a large wheel of cheese", "Berlin"]),
    ("Two plus two equals", ["four", "seventeen", "the sea"]),
    ("In Japanese, a water mill is", ["水車小屋", "café crème", "\N{SNOWMAN}"]),
    ("Once upon a", ["time", "table", "time, there was"]),
    ("def add(a, b):\n    return", ["a + b", "None", "b - a"]),
]


@pytest.fixture
def scores(tmp_path, monkeypatch):
    """Of each choice: its log-likelihood, and whether it is the greedy continuation."""
    rows = (json.dumps({"text": text, "choices": choices}) for text, choices in QUESTIONS)
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(tmp_path / "rows.jsonl")},
            "cache_dir": str(tmp_path / "cache"),
        },
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)

    def scores(backend, batch_size=1, **arguments):
        found = lm_eval.simple_evaluate(
            backend, arguments, ["local"], batch_size=batch_size, task_manager=manager
        )
        return [each for row in found["samples"]["local"] for each in row["filtered_resps"]]

    return scores


def test_log_likelihoods_are_those_of_transformers(scores, url, model):
    wanted = scores("hf", pretrained=model, dtype="float32", device="cpu")
    assert {is_greedy for _, is_greedy in wanted} == {False, True}
    for batch_size in (1, 4):
        found = scores("local-completions", batch_size, model=model, base_url=f"{url}/completions")
        assert [each for each, _ in found] == pytest.approx([x for x, _ in wanted], abs=1e-3)
        assert [each for _, each in found] == [each for _, each in wanted]
