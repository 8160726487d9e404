"""A gateway with every kind of route, and requests that are as large as can be in each field."""

import gzip
import io
import json
import shutil
from contextlib import asynccontextmanager

import aiohttp
import grpc
from aiohttp import web

from headrace.core.config.models import Checkpoint
from headrace.core.contracts.tensors import Tensor
from headrace.core.hub import fetch_text_files
from headrace.scheduler.upstreams.triton import wire
from headrace.scheduler.upstreams.triton.fields import sized
from support.fake_openai import FakeOpenAi
from support.fake_triton import EchoLlm, Embedder, FakeTriton, Model
from support.models import ENCODER, SMALL

CONTEXT_TOKENS = 131_072


class Brief(EchoLlm):
    def answer(self, prompt):
        return prompt[:3]


class Mirror(Model):
    """It answers with as many bytes as it was sent, without reading them."""

    async def respond(self, call):
        yield [Tensor("x", "BYTES", (1,), [bytes(len(call.raw))])]


class Vendor(FakeOpenAi):
    """It reads no request. Its answer is as large as the request, if that says `"user":"big"`."""

    async def _answer(self, request):
        data = await request.read()
        count = len(data) // 4 if b'"user":"big"' in data[:200] else 1
        choice = b'{"message":{"content":"hi"},"embedding":[%b1],"finish_reason":"stop"}'
        name = b"data" if request.path.endswith("embeddings") else b"choices"
        return web.Response(body=b'{"%b":[%b]}' % (name, choice % (b"0.5," * count)))


@asynccontextmanager
async def large_fleet(folder):
    """Gives a config, and the Triton replica that it names."""
    shutil.copytree(fetch_text_files(Checkpoint(source=SMALL)), text := folder / "text")
    settings = json.loads((text / "config.json").read_text())
    (text / "config.json").write_text(
        json.dumps(settings | {"max_position_embeddings": CONTEXT_TOKENS})
    )
    triton = await FakeTriton(Brief("llm"), Embedder("embed"), Mirror("other")).start()
    vendor, own = await Vendor().start(), {"p": {"triton": [triton.option]}}
    config = {
        "models": {
            "llm": {"source": str(text), "pools": own},
            "relayed": {"pools": {"p": vendor.pool}},
        },
        "embedders": {"embed": {"source": ENCODER, "pools": own}},
    }
    try:
        yield config, triton
    finally:
        await triton.stop()
        await vendor.stop()


def repeated(unit, size):
    return unit * (size // len(unit))


JSON_VALUES = {
    "text": lambda size: b'"%b"' % repeated(b"the cat, ", size),
    "spaces": lambda size: b'"%b"' % repeated(b" ", size),
    "escapes": lambda size: b'"%b"' % repeated(b'\\u00e9\\"', size),
    "special tokens": lambda size: b'"%b"' % repeated(b"<|im_end|><|", size),
    "numbers": lambda size: b"[%b1]" % repeated(b"1,", size),
    "strings": lambda size: b'[%b"a"]' % repeated(b'"a",', size),
    "objects": lambda size: b"[%b{}]" % repeated(b"{},", size),
    "messages": lambda size: (
        b'[%b{"role":"user","content":""}]' % repeated(b'{"role":"user","content":""},', size)
    ),
    "names": lambda size: b'{%b"z":1}' % b"".join(b'"%x":1,' % at for at in range(size // 11)),
    "digits": lambda size: repeated(b"9", size),
}
CHAT = '"messages":[{"role":"user","content":"hi"}]'
TENSOR = '"name":"x","datatype":"FP32","shape":[1,1],"data":[1]'
JSON_ROUTES = {
    "chat": ("/v1/chat/completions", '{"model":"llm",%s}', CHAT),
    "completions": ("/v1/completions", '{"model":"llm",%s}', '"prompt":"hi"'),
    "embeddings": ("/v1/embeddings", '{"model":"embed",%s}', '"input":"hi"'),
    "relayed": ("/v1/chat/completions", '{"model":"relayed",%s}', CHAT),
    "large answer": ("/v1/embeddings", '{"model":"relayed","user":"big",%s}', '"input":"hi"'),
    "generate": ("/v2/models/llm/generate", "{%s}", '"text_input":"hi"'),
    "generate, other": ("/v2/models/other/generate", "{%s}", '"x":[1]'),
    "infer": ("/v2/models/other/infer", "{%s}", f'"inputs":[{{{TENSOR}}}]'),
}
JSON_FIELDS = {
    "chat": ["messages", "content", "stop", "stream_options", "user", "model", "tools", "seed"],
    "completions": ["prompt"],
    "embeddings": ["input"],
    "relayed": ["messages", "content", "max_tokens", "user", "stream_options", "cache_salt"],
    "large answer": ["input"],
    "generate": ["text_input", "stop_words", "parameters", "id", "tenant"],
    "generate, other": ["x"],
    "infer": ["data", "text data", "shape", "inputs", "outputs", "parameters", "id", "other"],
}


def json_request(route, field, value):
    """Its path and body. A later field of one name replaces an earlier."""
    path, around, usual = JSON_ROUTES[route]
    if field == "content":
        field, value = "messages", b'[{"role":"user","content":%b}]' % value
    if route == "infer" and field in ("data", "text data", "shape"):
        kind, count = b"BYTES" if field == "text data" else b"INT8", value.count(b",") + 1
        if value.startswith(b'"'):
            value, count = b"[%b]" % value, 1
        fitting = b'"datatype":"%b","shape":[%d]' % (kind, count)
        tensor = b'%b,%b,"%b":%b' % (TENSOR.encode(), fitting, field.split()[-1].encode(), value)
        field, value = "inputs", b"[{%b}]" % tensor
    return path, around.encode() % b'%b,"%b":%b' % (usual.encode(), field.encode(), value)


def _tensor(name, datatype, data):
    return sized(5, sized(1, name) + sized(2, datatype) + sized(3, b"\x01")) + sized(7, data)


PROTOBUF_FIELDS = {
    "raw data": lambda size: _tensor(
        b"text_input", b"BYTES", wire.pack_bytes(repeated(b"a cat ", size))
    ),
    "typed text": lambda size: sized(
        5, sized(1, b"text_input") + sized(5, repeated(sized(8, b""), size))
    ),
    "typed numbers": lambda size: sized(
        5, sized(1, b"input_ids") + sized(5, sized(3, bytes(size)))
    ),
    "flags": lambda size: _tensor(b"stream", b"BOOL", bytes(size)),
    "inputs": lambda size: repeated(sized(5, b""), size),
    "outputs": lambda size: repeated(sized(6, b""), size),
    "raw entries": lambda size: repeated(sized(7, b""), size),
    "shape": lambda size: sized(5, sized(3, repeated(b"\x01", size))),
    "parameters": lambda size: b"".join(sized(4, sized(1, b"%x" % at)) for at in range(size // 11)),
    "id": lambda size: sized(3, repeated(b"a", size)),
    "model": lambda size: sized(1, repeated(b"a", size)),
    "unknown": lambda size: repeated(b"\x78\x01", size),
}


def protobuf_request(model, field, size):
    return sized(1, model.encode()) + PROTOBUF_FIELDS[field](size)


async def post(address, path, body, *, packed=False):
    """Its status and text."""
    data, headers = (gzip.compress(body, 1), {"Content-Encoding": "gzip"}) if packed else (body, {})
    async with (
        aiohttp.ClientSession() as session,
        session.post(f"http://{address}{path}", data=io.BytesIO(data), headers=headers) as reply,
    ):
        return reply.status, (await reply.read())[:300].decode(errors="replace")


async def call(address, method, message, *, packed=False):
    """Its code and message, or the size of its responses."""
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    compression = grpc.Compression.Gzip if packed else None
    async with grpc.aio.insecure_channel(address, options, compression) as channel:
        try:
            return "OK", sum([len(each) async for each in channel.unary_stream(method)(message)])
        except grpc.aio.AioRpcError as error:
            return error.code().name, error.details()
