"""`n` and several prompts: many answers, and one request in the books."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from random import Random

import openai
import pytest

from headrace.scheduler.pipeline.operation import AT_ONCE
from support.fake_triton import EchoLlm, Failure
from support.models import SMALL
from support.scripted_llm import ScriptedLlm
from support.waiting import until

HELLO = [{"role": "user", "content": "Hello"}]
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def says_its_seed(asked):
    return f"Seed {asked.sampling.seed}"


@pytest.fixture
async def replicas(rig):
    return [await rig.replica(rig.llm(says_its_seed), EchoLlm("echo")) for _ in range(2)]


def calls(replicas):
    return [call for replica in replicas for call in replica.calls]


async def test_choices_spread_over_replicas_and_are_the_same_streamed_or_whole(rig, replicas):
    gateway = await rig.serve(replicas, gateway={"policy": "least-request"})
    asked = {"model": "m", "messages": HELLO, "n": 4, "seed": 70}
    whole = await gateway.openai().chat.completions.create(**asked)
    wanted = {index: f"Seed {70 + index}" for index in range(4)}
    assert {each.index: each.message.content for each in whole.choices} == wanted
    assert [len(each.calls) for each in replicas] == [2, 2]

    stream = await gateway.openai().chat.completions.create(**asked, **WITH_USAGE)
    *chunks, last = [each async for each in stream]
    deltas = defaultdict(list)
    for (choice,) in (each.choices for each in chunks):
        deltas[choice.index].append(choice)
    assert {at: "".join(x.delta.content for x in each) for at, each in deltas.items()} == wanted
    for each in deltas.values():
        assert [x.delta.role for x in each] == ["assistant"] + [None] * (len(each) - 1)
        assert [x.finish_reason for x in each] == [None] * (len(each) - 1) + ["stop"]
    assert last.usage == whole.usage


async def test_the_prompt_counts_once_for_the_client_and_its_key(rig, replicas, keys, small_codec):
    gateway = await rig.serve(replicas, gateway=keys(app={"tokens_per_minute": 10_000}))
    reply = await gateway.openai("app").chat.completions.create(
        model="m", messages=HELLO, n=3, seed=70, max_tokens=9
    )
    read, written = (
        len(calls(replicas)[0].asked.prompt),
        3 * len(small_codec.tokenizer.encode("Seed 70")),
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (read, written)
    rows = {
        row.purpose: (row.requests, row.input_tokens, row.output_tokens) for row in gateway.ledger()
    }
    assert rows == {"served": (1, read, written), "retried": (0, 2 * read, 0)}
    assert await gateway.metric("headrace_requests_total") == 1
    assert await gateway.metric("headrace_tokens_total") == read + written
    assert (gateway.leases, gateway.process.pipeline.budget.request_bytes) == (0, 0)


async def test_a_key_reserves_every_choice(rig, replicas, keys):
    gateway = await rig.serve(replicas, gateway=keys(app={"tokens_per_minute": 1000}))
    create = gateway.openai("app").completions.create
    for replica in replicas:
        replica.models["m"].gate.clear()
    first = asyncio.create_task(create(model="m", prompt="a", n=8, max_tokens=300))
    await until(lambda: len(calls(replicas)) == 8)
    with pytest.raises(openai.RateLimitError):
        await create(model="m", prompt="a")
    first.cancel()
    await until(lambda: all(each.cancelled for each in calls(replicas)) and not gateway.leases)
    assert await gateway.metric("headrace_requests_total", code="CANCELLED") == 1


@pytest.mark.parametrize("in_ids", [False, True])
async def test_several_prompts_give_their_choices_in_order(rig, replicas, small_codec, in_ids):
    gateway, texts = await rig.serve(replicas), ["one two", "three", "four five six"]
    prompts = [small_codec.tokenizer.encode(each) for each in texts] if in_ids else texts
    reply = await gateway.openai().completions.create(model="echo", prompt=prompts, n=2)
    assert [(each.index, each.text) for each in reply.choices] == [
        (index, texts[index // 2]) for index in range(6)
    ]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (6, 12)


async def test_without_a_seed_no_two_choices_share_one(rig, replicas):
    gateway = await rig.serve(replicas)
    await gateway.openai().completions.create(model="m", prompt=["a", "a"], n=3)
    assert len({each.asked.sampling.seed for each in calls(replicas)}) == 6


async def test_only_so_many_run_at_once(rig, replicas):
    gateway = await rig.serve(replicas, gateway={"policy": "round-robin"})
    for replica in replicas:
        replica.models["echo"].gate.clear()
    reply = asyncio.create_task(gateway.openai().completions.create(model="echo", prompt="a", n=80))
    await until(lambda: len(calls(replicas)) == AT_ONCE)
    assert gateway.leases == AT_ONCE
    for replica in replicas:
        replica.models["echo"].gate.set()
    assert [each.text for each in (await reply).choices] == ["a"] * 80


async def test_a_broken_choice_resumes_by_itself(rig):
    models = [rig.llm(), rig.llm()]
    models[0].breaks_at = 3
    replicas = [await rig.replica(each) for each in models]
    gateway, texts = await rig.serve(replicas, gateway={"policy": "round-robin"}), ["", ""]
    stream = await gateway.openai().completions.create(model="m", prompt="a", n=2, **WITH_USAGE)
    async for chunk in stream:
        for choice in chunk.choices:
            texts[choice.index] += choice.text
        if all(texts):
            models[0].pause.set()
    assert texts == [models[0].script] * 2
    assert (chunk.usage.prompt_tokens, chunk.usage.completion_tokens) == (1, 14)
    assert await gateway.metric("headrace_retries_total", kind="resume") == 1
    assert await gateway.metric("headrace_tokens_total") == 15


async def test_a_choice_that_fails_ends_the_others(rig):
    class FailsOne(EchoLlm):
        async def respond(self, call):
            await self.pause.wait() if call.asked.sampling.seed else await until(lambda: has_all())
            raise Failure("INTERNAL", "CUDA error")
            yield

    def has_all():
        return len(replica.calls) >= 3

    gateway = await rig.serve([replica := await rig.replica(FailsOne("m"))])
    with pytest.raises(openai.InternalServerError):
        await gateway.openai().completions.create(model="m", prompt="a", n=3, seed=0)
    await until(lambda: not replica.open_calls and not gateway.leases)
    assert await gateway.metric("headrace_requests_total") == 1


async def test_all_choices_begin_in_one_pool(rig, replicas):
    pools = {f"p{at}": {"triton": [each.option], "weight": 1} for at, each in enumerate(replicas)}
    gateway = await rig.configured(models={"m": {"source": SMALL, "pools": pools}})
    await gateway.openai().completions.create(model="m", prompt=["a", "b"], n=10)
    assert sorted(len(each.calls) for each in replicas) == [0, 20]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"n": 129}, "'n'"),
        ({"n": 128, "prompt": ["a"] * 9}, "'n' times the number of prompts"),
        ({"prompt": ["a", ""]}, "'prompt' is empty"),
        ({"prompt": [[1], []]}, "'prompt' is empty"),
        ({"prompt": []}, "'prompt' is empty"),
        ({"prompt": ["a", " a" * 9000]}, "too long"),
        ({"prompt": [[1], [10**6]]}, "from 0 to 49151"),
        ({"prompt": [1, -2]}, "'prompt.1'"),
        ({"prompt": [1, True]}, "'prompt"),
        ({"n": 2, "best_of": 3}, "'best_of' is not supported"),
    ],
    ids=range(10),
)
async def test_nothing_is_sent_unless_all_can_be(rig, replicas, body, named):
    gateway = await rig.serve(replicas)
    error = await gateway.refusal("/v1/completions", {"model": "m", "prompt": "a"} | body)
    assert named in error["message"]
    assert not calls(replicas)


async def test_choices_of_a_long_prompt_begin_over_several_turns_of_the_loop(rig, replicas):
    gateway, seen = await rig.serve(replicas, gateway={"policy": "round-robin"}), set()
    for replica in replicas:
        replica.models["m"].gate.clear()
    create = gateway.openai().completions.create
    reply = asyncio.create_task(create(model="m", prompt=[5] * 8000, n=12))
    while gateway.leases < 12:
        seen.add(gateway.leases)
        await asyncio.sleep(0)
    assert seen == {0, 5, 10}
    for replica in replicas:
        replica.models["m"].gate.set()
    assert len((await reply).choices) == 12


@pytest.mark.parametrize("seed", range(6))
async def test_whatever_fails_a_client_gets_whole_choices_or_an_error(rig, keys, seed):
    source, right = Random(seed), rig.llm().script

    class Unsteady(ScriptedLlm):
        async def respond(self, call):
            async for outputs in super().respond(call):
                await asyncio.sleep(source.random() / 500)
                if source.random() < 0.012 * seed:
                    raise Failure("INTERNAL", "CUDA error")
                yield outputs

    replicas = [await rig.replica(Unsteady("m", rig.llm().tokenizer)) for _ in range(3)]
    gateway = await rig.serve(replicas, gateway=keys(app={}))
    gateway.process.pipeline.observers.append((outcomes := []).append)
    for count in range(1, 4):
        n, texts, usage = source.choice([2, 5, 20]), defaultdict(str), None
        create = gateway.openai("app").completions.create
        with suppress(openai.APIError):
            async for chunk in await create(model="m", prompt=["a", "b c"], n=n, **WITH_USAGE):
                usage = chunk.usage
                for choice in chunk.choices:
                    texts[choice.index] += choice.text
        assert len(outcomes) == count
        assert all(right.startswith(each) for each in texts.values())
        assert bool(usage) == (outcomes[-1].error is None)
        if usage:
            assert list(texts.values()) == [right] * 2 * n
            assert usage.total_tokens == outcomes[-1].usage.tokens == 3 + 2 * n * 7
        await until(lambda: not gateway.leases)
        assert gateway.process.pipeline.budget.request_bytes == 0


async def test_openais_client_joins_a_stream_whose_last_choice_is_the_first_to_begin(rig):
    class LastIsFirst(ScriptedLlm):
        async def respond(self, call):
            if call.asked.sampling.seed != 2:
                await self.pause.wait()
            async for outputs in super().respond(call):
                yield outputs

    llm = LastIsFirst("m", rig.llm().tokenizer, says_its_seed)
    gateway = await rig.serve([await rig.replica(llm)])
    asked = {"model": "m", "messages": HELLO, "n": 3, "seed": 0}
    async with gateway.openai().chat.completions.stream(**asked) as stream:
        async for _ in stream:
            llm.pause.set()
        choices = stream.current_completion_snapshot.choices
    assert [each.message.content for each in choices] == ["Seed 0", "Seed 1", "Seed 2"]
