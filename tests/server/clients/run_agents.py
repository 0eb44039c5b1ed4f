"""The OpenAI Agents SDK: a tool call and a structured final output, streamed and unstreamed."""

import asyncio
import sys
from typing import Literal

from agents import Agent, ModelSettings, Runner, function_tool
from pydantic import BaseModel

MODEL = f"openai/{sys.argv[2]}"  # the SDK reads the text before the first slash as a provider
requested_cities = []


class Advice(BaseModel):
    umbrella: bool


# The model is too small to stop calling a tool that it is offered.
@function_tool(is_enabled=lambda context, agent: not requested_cities)
def get_weather(city: Literal["Paris", "Oslo"]) -> str:
    """Get a city's weather."""
    requested_cities.append(city)
    return "Rain"


async def main():
    # The SDK resets tool_choice after the call.
    settings = ModelSettings(tool_choice="required", parallel_tool_calls=False, temperature=0)
    agent = Agent("weather", model=MODEL, tools=[get_weather], output_type=Advice, model_settings=settings)
    result = await Runner.run(agent, "What is the weather in Paris?")
    assert isinstance(result.final_output, Advice)
    assert requested_cities

    requested_cities.clear()
    stream = Runner.run_streamed(agent, [*result.to_input_list(), {"role": "user", "content": "And Oslo?"}])
    event_types = {event.type async for event in stream.stream_events()}
    assert event_types >= {"raw_response_event", "run_item_stream_event"}
    assert isinstance(stream.final_output, Advice)
    assert requested_cities


asyncio.run(main())
