"""Each library completes a tool call, its result and a typed answer, in each dialect that it speaks."""

import asyncio

import agents
import langchain.agents
import litellm
import openai
import pydantic_ai
import pytest
from langchain.agents.middleware import wrap_model_call
from langchain.agents.structured_output import ToolStrategy
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError
from langchain_core.tools import StructuredTool
from langchain_openai import ChatOpenAI
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from tests.clients.weather import (
    ANSWER,
    CALL_FIRST,
    KEY,
    MODEL,
    NO_CALL,
    QUESTION,
    TOO_LONG,
    Place,
    Weather,
    weather_tool,
)

each_dialect = pytest.mark.parametrize("dialect", ["chat", "responses", "messages"])
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["full", "streamed"])


@streamed_or_not
@pytest.mark.parametrize("kind", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_openai_agents(url, kind, stream):
    get_weather, cities = weather_tool()

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY) as client:
            agent = agents.Agent(
                "Forecaster",
                model=kind(MODEL, client),
                tools=[agents.function_tool(get_weather)],
                output_type=Weather,
                model_settings=agents.ModelSettings(
                    tool_choice="required", parallel_tool_calls=False, extra_body=NO_CALL
                ),
            )
            if not stream:
                return await agents.Runner.run(agent, QUESTION)
            result = agents.Runner.run_streamed(agent, QUESTION)
            async for _ in result.stream_events():
                pass
            return result

    assert (asyncio.run(run()).final_output, cities) == (ANSWER, ["Paris"])


@streamed_or_not
@each_dialect
def test_pydantic_ai(url, dialect, stream):
    get_weather, cities = weather_tool()
    if dialect == "messages":
        model = AnthropicModel(MODEL, provider=AnthropicProvider(base_url=url, api_key=KEY))
    else:
        kind = OpenAIChatModel if dialect == "chat" else OpenAIResponsesModel
        model = kind(MODEL, provider=OpenAIProvider(base_url=f"{url}/v1", api_key=KEY))

    async def only_once(context, definition):
        return None if cities else definition

    agent = pydantic_ai.Agent(
        model,
        tools=[pydantic_ai.Tool(get_weather, prepare=only_once)],
        output_type=Weather,
        model_settings={"extra_body": CALL_FIRST, "parallel_tool_calls": False, "max_tokens": 100},
    )

    async def run():
        if not stream:
            return (await agent.run(QUESTION)).output
        async with agent.run_stream(QUESTION) as result:
            return await result.get_output()

    assert (asyncio.run(run()), cities) == (ANSWER, ["Paris"])


def langchain_model(url, dialect, stream=False):
    options = {"model": MODEL, "api_key": KEY, "max_tokens": 100, "streaming": stream}
    if dialect == "messages":
        return ChatAnthropic(base_url=url, model_kwargs={"extra_body": CALL_FIRST}, **options)
    return ChatOpenAI(base_url=f"{url}/v1", use_responses_api=dialect == "responses", extra_body=CALL_FIRST, **options)


@streamed_or_not
@each_dialect
def test_langchain(url, dialect, stream):
    get_weather, cities = weather_tool()

    @wrap_model_call
    def only_once(request, handler):
        tools = [] if cities else request.tools
        return handler(request.override(tools=tools, model_settings={"parallel_tool_calls": False}))

    model = langchain_model(url, dialect, stream)
    tool = StructuredTool.from_function(get_weather, args_schema=Place.model_json_schema())
    agent = langchain.agents.create_agent(model, [tool], response_format=ToolStrategy(Weather), middleware=[only_once])
    result = agent.invoke({"messages": [{"role": "user", "content": QUESTION}]})
    assert (result["structured_response"], cities) == (ANSWER, ["Paris"])


def litellm_options(url, dialect):
    prefix = {"chat": "openai", "responses": "openai/responses", "messages": "anthropic"}[dialect]
    base = url if dialect == "messages" else f"{url}/v1"
    return {"model": f"{prefix}/{MODEL}", "api_base": base, "api_key": KEY, "max_tokens": 100, "temperature": 0}


@streamed_or_not
@each_dialect
def test_litellm(url, dialect, stream):
    get_weather, cities = weather_tool()
    messages = [{"role": "user", "content": QUESTION}]

    def complete(**options):
        response = litellm.completion(messages=messages, stream=stream, **litellm_options(url, dialect), **options)
        if stream:
            response = litellm.stream_chunk_builder(list(response), messages)
        return response.choices[0].message

    function = {"name": "get_weather", "description": Place.__doc__, "parameters": Place.model_json_schema()}
    choice = {"type": "function", "function": {"name": "get_weather"}}
    message = complete(tools=[{"type": "function", "function": function}], tool_choice=choice)
    (call,) = message.tool_calls
    result = get_weather(Place.model_validate_json(call.function.arguments).city)
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    answer = Weather.model_validate_json(complete(response_format=Weather).content)
    assert (answer, cities) == (ANSWER, ["Paris"])


@each_dialect
def test_libraries_know_a_prompt_that_is_over_the_context(url, dialect):
    with pytest.raises(ContextOverflowError):
        langchain_model(url, dialect).invoke(TOO_LONG)
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(messages=[{"role": "user", "content": TOO_LONG}], **litellm_options(url, dialect))
