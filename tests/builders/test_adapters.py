"""What a build makes of adapters, and those that it refuses."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.builders.adapters import checked_adapters
from headrace.builders.build.assemble import Assembly
from headrace.builders.build.gate import Verdict
from headrace.builders.build.plan import BuildPlan
from headrace.builders.quality.report import judge
from headrace.builders.repository.files import repository_files
from headrace.builders.repository.reading import read_config
from headrace.control.config_file import load_config
from headrace.control.local.contents import Contents
from headrace.control.local.versions import check_can_follow
from headrace.core.adapters.held import read_listing
from headrace.core.config.engines import Gate
from headrace.core.config.models import Llm
from headrace.core.errors import HeadraceError, SetupError
from support.tiny_adapters import write_adapter
from support.tiny_models import write_tiny_llm

WEIGHTS = "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    write_adapter(folder / "sql", write_tiny_llm(folder / "base"))
    return folder


@pytest.fixture
def folder(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "copy")


def check(folder, **engine):
    given = {"source": str(folder / "base"), "adapters": {"sql": str(folder / "sql")}}
    return checked_adapters(Llm.model_validate(given | {"engine": engine}))


def change_settings(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"peft_type": "IA3"}, "its peft_type is IA3"),
        ({"task_type": "SEQ_CLS"}, "its task_type is SEQ_CLS"),
        ({"init_lora_weights": "pissa_niter_4"}, "its init_lora_weights is pissa_niter_4"),
        ({"init_lora_weights": "olora"}, "its init_lora_weights is olora"),
        ({"modules_to_save": ["lm_head"]}, "it sets modules_to_save"),
        ({"trainable_token_indices": [3]}, "it sets trainable_token_indices"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "it sets layer_replication"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "it sets target_parameters"),
        ({"use_qalora": True}, "it sets use_qalora"),
        ({"alora_invocation_tokens": [1, 2]}, "it sets alora_invocation_tokens"),
        ({"of_a_later_peft": {"on": True}}, "it sets of_a_later_peft"),
        ({"r": "4"}, "its r is '4'; it must be a whole number"),
        ({"alpha_pattern": {"q_proj": None}}, "its alpha_pattern is"),
        ({"rank_pattern": {"(": 4}}, "its pattern '(' is wrong"),
        ({"r": 8}, "has the shape [4, 64], and this model and its settings ask for [8, 64]"),
        ({"use_dora": True}, "lacks the tensor model.layers.0.self_attn.q_proj.lora_magnitude"),
        ({"target_modules": ["o_proj"]}, "lacks the tensor model.layers.0.self_attn.o_proj"),
        ({"target_modules": ["c_attn"]}, "name none of the model's projections"),
    ],
    ids=lambda each: str(each)[:40],
)
def test_setting_that_is_not_computed_is_refused_by_name(folder, changes, problem):
    change_settings(folder / "sql/adapter_config.json", **changes)
    with pytest.raises(SetupError) as refusal:
        check(folder)
    assert str(refusal.value).startswith("the adapter sql: ")
    assert problem in str(refusal.value)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("module", ["embed_tokens", "lm_head"])
def test_adapter_of_the_embeddings_or_the_head_is_refused(folder, module):
    write_adapter(folder / "sql", folder / "base", target_modules=["q_proj", module])
    with pytest.raises(SetupError, match=r"it has the tensor \S*(embed_tokens|lm_head).*merge"):
        check(folder)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"hidden_size": 128}, "it was trained on another base"),
        ({"num_key_value_heads": 4}, "v_proj.lora_B.weight has the shape"),
        ({"num_hidden_layers": 1}, "it has the tensor model.layers.1"),
        ({"num_hidden_layers": 3}, "it lacks the tensor model.layers.2"),
    ],
)
def test_base_of_another_shape_is_refused(folder, changes, problem):
    change_settings(folder / "base/config.json", **changes)
    with pytest.raises(SetupError, match=problem):
        check(folder)


def test_files_that_would_be_ignored_or_cannot_be_read_are_refused(folder):
    (folder / "base/chat_template.jinja").write_text("{{ messages }}")
    (template := folder / "sql/chat_template.jinja").write_text("{{ messages }}\n")
    assert check(folder)
    template.write_text("{{ messages }}!")
    with pytest.raises(SetupError, match="another chat template than its model's"):
        check(folder)
    (weights := folder / "sql" / WEIGHTS).write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(SetupError, match="is cut short"):
        check(folder)
    weights.rename(weights.with_suffix(".bin"))
    with pytest.raises(SetupError, match=f"has no {WEIGHTS}"):
        check(folder)


def test_tokenizer_beside_an_adapter_may_differ_only_in_its_padding(folder):
    stated = {"pad_token": "[PAD]", "added_tokens_decoder": {"9000": {"content": "[PAD]"}}}
    (path := folder / "sql/tokenizer_config.json").write_text(json.dumps(stated))
    assert check(folder)
    change_settings(path, pad_token=None)
    with pytest.raises(SetupError, match=r"has the token '\[PAD\]', which its model's lacks"):
        check(folder)
    change_settings(path, added_tokens_decoder={}, eos_token="a")
    with pytest.raises(SetupError, match="whose end token is 'a'"):
        check(folder)


@pytest.mark.parametrize(
    ("engine", "way_out"),
    [
        ({"runtime": "tensorrt-llm", "quantization": {}}, "tensorrt-llm-api or torch"),
        ({"runtime": "tensorrt-llm-api", "speculation": True}, "speculation; remove that"),
    ],
)
def test_runtime_that_cannot_names_the_way_out(folder, engine, way_out):
    assert check(folder, runtime="tensorrt-llm-api", quantization={})
    with pytest.raises(HeadraceError, match=way_out):
        check(folder, **engine)


def test_llm_class_is_given_no_dora(folder):
    write_adapter(folder / "sql", folder / "base", use_dora=True)
    assert check(folder)
    with pytest.raises(SetupError, match=r"neither DoRA nor biases; set engine\.runtime to torch"):
        check(folder, runtime="tensorrt-llm-api")


def configured(folder, **adapters):
    intents = {name: {"model": "acme/sql", "examples": [name]} for name in ("one", "two")}
    given = {"models": {"chat": {"source": "base", "adapters": adapters}}}
    given |= {"intents": intents} if "acme/sql" in adapters else {}
    (path := folder / "config.yaml").write_text(json.dumps(given))
    return load_config(path), path


def assembled(folder, **adapters):
    plan = BuildPlan(*(found := configured(folder, **adapters)), "local", dry_run=False)
    plan.store.cache.mkdir(parents=True, exist_ok=True)
    manifest = Assembly(plan, {"chat": Verdict(judge({}, Gate()))}, force=True).run(None)
    return found[0], plan.store.folder("local", manifest.version)


def test_build_holds_its_adapters_as_they_were(folder):
    config, first = assembled(folder, sql="sql")
    assert assembled(folder, sql="sql")[1] == first
    before = (weights := folder / "sql" / WEIGHTS).read_bytes()
    tensors = {name: each.clone() for name, each in load_file(weights).items()}
    tensors[f"{Q}.lora_B.weight"] += torch.tensor(1e-3)
    save_file(tensors, folder / "changed")
    weights.write_bytes((folder / "changed").read_bytes())  # in place, which a link would follow
    _, second = assembled(folder, sql="sql")

    stated = read_config(first / "repository/chat/config.pbtxt").parameters["adapters"]
    held = read_listing(stated.string_value)["sql"]
    assert (first / "repository/chat/1" / held.source / WEIGHTS).read_bytes() == before
    old, new = (Contents.read(config, "local", each) for each in (first, second))
    assert old.shared_with(new) == {"chat"}
    with pytest.raises(SetupError, match="does not hold sql"):
        check_can_follow(config, None, "local", assembled(folder)[1])


def test_router_knows_the_model_of_an_intents_adapter(folder):
    files = repository_files(configured(folder, **{"acme/sql": "sql"})[0], "local")
    routes = json.loads(files["router/1/routes.json"])
    assert (routes["adapter_bases"], [*routes["models"]]) == ({"acme/sql": "chat"}, ["chat"])
