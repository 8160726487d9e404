from pathlib import Path

import pytest

from headrace.builders.build.assemble import settings_fingerprint
from headrace.control.config_file import MAX_CONFIG_BYTES, load_config
from headrace.core.errors import ConfigError

MODEL = "models:\n  small:\n    source: a/b\n"


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "fleet.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(path)

    return load


def test_default_config_has_the_names_that_users_rely_on():
    config = load_config()
    assert list(config.pooled) == ["small", "large", "embed", "rerank"]
    assert list(config.intents) == ["grammar", "chat", "summarize", "related_questions"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (MODEL + "    pool: {}\n", ":4: models.small.pool: unknown key; did you mean 'pools'?"),
        ("models:\n  small: {}\n", ":2: models.small.source: this key is required"),
        (MODEL + "    pools: {a: {replicas: 0}}\n", ":4: models.small.pools.a.replicas: found 0"),
        (MODEL + "    pools: {a: {}}\n", "models.small.pools.a: give "),
        (MODEL + "    pools: {a: {triton: [host]}}\n", "'host' is not HOST:PORT"),
        (
            "embedders:\n  e:\n    source: a/b\n    pools: {a: {replicas: 1, source: c/d}}\n",
            ":4: embedders.e.pools.a.source: only an LLM's pool takes it",
        ),
        (MODEL + "    slo: {ttft_ms: .nan}\n", "models.small.slo.ttft_ms"),
        (MODEL + "intents:\n  chat: {model: smal}\n", ":5: intents.chat.model: no LLM is named"),
        (MODEL + "intents:\n  small: {model: small}\n", "already used by models.small"),
        (MODEL + "  small: {source: c/d}\n", ":4: not valid YAML: the key 'small' appears twice"),
        ("models:\n  ../up: {source: a/b}\n", "a name is up to 128 letters"),
        ("models:\n  ensemble: {source: a/b}\n", "already used by Headrace itself"),
        ("models: [\n", "not valid YAML"),
        ("", "there is nothing to serve"),
        (b"models: \xff", "not a text file in UTF-8"),
        (MODEL + "version: 2\n", ":4: version"),
        ("#" * (MAX_CONFIG_BYTES + 1), "at most 4 MB"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_error_names_the_file_the_key_and_the_fix(load, content, message):
    with pytest.raises(ConfigError) as raised:
        load(content)
    assert "fleet.yaml" in str(raised.value)
    assert message in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_saved_on_windows_reads_the_same(load, encoding):
    assert load(MODEL.replace("\n", "\r\n").encode(encoding)) == load(MODEL)


def test_folder_is_relative_to_the_config_file(load, tmp_path):
    (tmp_path / "weights").mkdir()
    config = load("models:\n  small: {source: weights}\n")
    assert config.models["small"].source == str(tmp_path / "weights")


def test_pool_serves_its_own_checkpoint(load, tmp_path):
    (tmp_path / "tuned").mkdir()
    config = load(f"""{MODEL}    revision: r1
    context_tokens: 900
    pools:
      live: {{replicas: 1}}
      later: {{replicas: 1, revision: r2, engine: {{kv_cache_tokens: 512}}}}
      tuned: {{replicas: 1, source: tuned, context_tokens: 2000}}
""")
    llms = [config.llms_in(pool)["small"] for pool in ("live", "later", "tuned")]
    assert [(each.source, each.revision, each.context_limit) for each in llms] == [
        ("a/b", "r1", 900),
        ("a/b", "r2", 512),
        (str(tmp_path / "tuned"), None, 2000),
    ]


def test_adding_a_checkpoint_and_retiring_the_old_one_needs_no_other_build(load):
    before = load(MODEL + "    pools: {old: {replicas: 1}}")
    during = load(MODEL + "    pools: {old: {replicas: 1}, new: {replicas: 1, source: c/d}}")
    after = load("models: {small: {source: c/d, pools: {new: {replicas: 1}}}}")
    assert settings_fingerprint(before, "old") == settings_fingerprint(during, "old")
    assert settings_fingerprint(during, "new") == settings_fingerprint(after, "new")
    assert settings_fingerprint(during, "new") != settings_fingerprint(during, "old")


def test_config_that_is_a_link_keeps_its_files_and_its_state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for name in ("1", "2"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "keys.json").touch()
        (tmp_path / name / "c.yaml").write_text(
            "{models: {m: {source: a/b}}, gateway: {keys_file: keys.json}}"
        )
    (ledger := Path(load_config(tmp_path / "1/c.yaml").control.state)).mkdir(parents=True)
    for name in ("1", "2"):
        (tmp_path / "new").symlink_to(f"{name}/c.yaml")
        config = load_config((tmp_path / "new").replace(tmp_path / "c.yaml"))
        assert config.gateway.keys_file == str(tmp_path / name / "keys.json")
        assert Path(config.control.state).samefile(ledger)
