"""Two real llama.cpp servers as one pool."""

import asyncio
import json
import socket
import subprocess
from contextlib import ExitStack, suppress

import aiohttp
import gguf
import numpy as np
import pytest

from support.programs import program
from support.waiting import until

KEY = "for-llama-cpp"
WIDTH = 128
HI = [{"role": "user", "content": "Hi"}]


def write_model_that_says_a(path):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁b", "▁a"]
    kinds = [gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(4096)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(pieces)
    writer.add_token_scores([0.0] * len(pieces))
    writer.add_token_types([*kinds, *[gguf.TokenType.NORMAL] * 2])
    ones = np.ones((len(pieces), WIDTH), np.float32)
    says_a = np.zeros_like(ones)
    says_a[-2:] = [[0.5], [1]]  # and "b" once "a" is penalized
    tensors = {"token_embd": ones, "output": says_a, "output_norm": ones[0]}
    tensors |= dict.fromkeys(("blk.0.attn_norm", "blk.0.ffn_norm"), ones[0])
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        tensors[f"blk.0.{name}"] = np.zeros((WIDTH, WIDTH), np.float32)
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture
async def urls(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_API_KEY", KEY)
    write_model_that_says_a(model := tmp_path / "a.gguf")
    options = [
        "--metrics",
        "--threads",
        "1",
        "--parallel",
        "2",
        "--ctx-size",
        "8192",
        "--threads-http",
        "16",
    ]
    with ExitStack() as running:
        urls = []
        for _ in range(2):
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            command = [program("llama-server"), "-m", model, "--port", str(port), *options]
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            running.callback(running.enter_context(subprocess.Popen(command, **quiet)).kill)
            urls.append(f"http://127.0.0.1:{port}/v1")

        async def have_loaded():
            with suppress(aiohttp.ClientError):
                for url in urls:
                    async with aiohttp.request("GET", f"{url}/health", raise_for_status=True):
                        pass
                return True

        await until(have_loaded)
        yield urls


async def keep_busy(url):
    body = {"prompt": "a", "max_tokens": 4000, "temperature": 0}
    while True:
        async with aiohttp.request(
            "POST", f"{url}/completions", json=body, headers={"Authorization": f"Bearer {KEY}"}
        ) as reply:
            assert reply.status == 200


async def test_server_that_is_loaded_directly_gets_under_a_tenth(rig, urls):
    pool = {"openai": {"urls": urls, "key_env": "LLAMA_API_KEY"}}
    gateway = await rig.configured(models={"chat": {"pools": {"own": pool}}})
    client, (busy, idle) = gateway.openai(), gateway.fleet.replicas

    async def ask_twice():
        asked = {"model": "chat", "messages": HI, "max_tokens": 3, "temperature": 0}
        replies = await asyncio.gather(*(client.chat.completions.create(**asked) for _ in "ab"))
        assert {each.choices[0].message.content.strip() for each in replies} == {"a a a"}
        assert {each.usage.completion_tokens for each in replies} == {3}

    for _ in range(5):
        await ask_twice()
    placed = gateway.fleet.placed
    assert placed[busy, "chat"] >= 3
    assert placed[idle, "chat"] >= 3

    others = [asyncio.create_task(keep_busy(urls[0])) for _ in range(8)]
    load = gateway.fleet.replicas[busy].load.models["chat"]
    try:
        await until(lambda: load.reported and load.reported.requests >= 7)
        placed.clear()
        for _ in range(20):
            await ask_twice()
    finally:
        for each in others:
            each.cancel()
        await asyncio.wait(others)
    assert placed[busy, "chat"] < 4
    assert placed[busy, "chat"] + placed[idle, "chat"] == 40


async def test_settings_that_it_would_ignore_are_translated_or_refused(rig, urls):
    pool = {"openai": {"urls": urls, "key_env": "LLAMA_API_KEY"}}
    gateway = await rig.configured(models={"chat": {"pools": {"own": pool}}})
    body = {"model": "chat", "prompt": "a", "max_tokens": 2, "temperature": 0}
    texts = [
        json.loads((await gateway.post("/v1/completions", body | more))[2])
        for more in ({}, {"repetition_penalty": 1000}, {"min_tokens": 1})
    ]
    assert [" b" in each["choices"][0]["text"] for each in texts[:2]] == [False, True]
    assert "min_tokens is not supported" in texts[2]["error"]["message"]
    scored = json.loads((await gateway.post("/v1/completions", body | {"logprobs": 0}))[2])
    assert len(scored["choices"][0]["logprobs"]["content"]) == 2
