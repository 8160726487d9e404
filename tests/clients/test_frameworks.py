"""`openai`, LangChain and pydantic-ai.

They sample, as by default. A model this small says little that is right, so the schemas leave it
few ways to go on, and the tests ask only that it is understood.
"""

import json
from typing import Literal

import openai
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel
from pydantic_ai import Agent, NativeOutput
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

QUESTION = "Is it raining in Paris?"
ASKED = [{"role": "user", "content": QUESTION}]

City = Literal["Paris", "Oslo"]


class Weather(BaseModel):
    """The weather in a city."""

    city: City
    raining: bool


@tool
def look_up(city: City) -> str:
    """Look up the weather in a city."""
    return f"It is raining in {city}."


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=url, api_key="none") as client:
        yield client


def test_openai_parses_an_answer_whole_and_streamed(client, model):
    whole = client.chat.completions.parse(model=model, messages=ASKED, response_format=Weather)
    assert isinstance(whole.choices[0].message.parsed, Weather)
    with client.chat.completions.stream(model=model, messages=ASKED, response_format=Weather) as it:
        assert isinstance(it.get_final_completion().choices[0].message.parsed, Weather)


def test_openai_calls_a_tool_and_gives_its_result_back(client, model):
    options = {"model": model, "tools": [openai.pydantic_function_tool(Weather)]}
    chat = client.chat.completions
    first = chat.parse(messages=ASKED, tool_choice="required", **options)
    (choice,) = first.choices
    assert choice.finish_reason == "tool_calls"
    calls = choice.message.tool_calls
    assert all(isinstance(each.function.parsed_arguments, Weather) for each in calls)

    results = [{"role": "tool", "tool_call_id": each.id, "content": "Yes"} for each in calls]
    after = chat.create(messages=[*ASKED, choice.message, *results], max_tokens=8, **options)
    assert after.usage.prompt_tokens > first.usage.total_tokens

    named = {"type": "function", "function": {"name": "Weather"}}
    with chat.stream(messages=ASKED, tool_choice=named, **options) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)


def test_openai_responses(client, model):
    said = client.responses.create(model=model, input=QUESTION, max_output_tokens=16, temperature=0)
    assert said.output_text
    parsed = client.responses.parse(model=model, input=QUESTION, text_format=Weather)
    assert isinstance(parsed.output_parsed, Weather)

    function = {"type": "function", "name": "report", "parameters": Weather.model_json_schema()}
    options = {"model": model, "tools": [function]}
    with client.responses.stream(input=ASKED, tool_choice="required", **options) as stream:
        calls = (first := stream.get_final_response()).output
    assert [Weather(**json.loads(each.arguments)) for each in calls]
    results = [{"type": "function_call_output", "call_id": x.call_id, "output": "1"} for x in calls]
    after = client.responses.create(input=ASKED + calls + results, max_output_tokens=16, **options)
    assert after.usage.input_tokens > first.usage.total_tokens


@pytest.mark.parametrize("method", [None, "function_calling"])
def test_langchain_gives_structured_output(url, model, method):
    chat = ChatOpenAI(model=model, base_url=url, api_key="none")
    structured = chat.with_structured_output(Weather, **{"method": method} if method else {})
    assert isinstance(structured.invoke(QUESTION), Weather)
    assert isinstance(list(structured.stream(QUESTION))[-1], Weather)


@pytest.mark.parametrize("responses", [False, True])
def test_langchain_binds_tools(url, model, responses):
    chat = ChatOpenAI(model=model, base_url=url, api_key="none", use_responses_api=responses)
    messages = [HumanMessage(QUESTION)]
    messages.append(called := chat.bind_tools([look_up], tool_choice="any").invoke(messages))
    assert called.tool_calls
    messages += map(look_up.invoke, called.tool_calls)
    assert messages[-1].content.startswith("It is raining")
    after = chat.bind_tools([look_up]).invoke(messages, max_tokens=16)
    assert after.usage_metadata["input_tokens"] > called.usage_metadata["total_tokens"]


@pytest.mark.parametrize("kind", [OpenAIChatModel, OpenAIResponsesModel])
@pytest.mark.parametrize("output", [Weather, NativeOutput(Weather)], ids=["tool", "native"])
async def test_pydantic_ai_gives_typed_output(url, model, kind, output):
    provider = OpenAIProvider(base_url=url, api_key="none")
    agent = Agent(kind(model, provider=provider), output_type=output)
    assert isinstance((await agent.run(QUESTION)).output, Weather)
    async with agent.run_stream(QUESTION) as stream:
        assert isinstance(await stream.get_output(), Weather)
    await provider.client.close()
