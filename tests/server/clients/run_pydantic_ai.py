"""pydantic-ai with its default model classes: a streamed text, a structured output, and their history."""

import asyncio
import sys
from typing import Literal

from pydantic import BaseModel
from pydantic_ai import Agent

MODEL = sys.argv[2]


class Sentiment(BaseModel, extra="forbid"):
    label: Literal["positive", "negative"]


async def main():
    for provider in ("openai", "anthropic"):
        agent = Agent(f"{provider}:{MODEL}", instructions="Answer in one word.")
        settings = {"max_tokens": 40, "temperature": 0}
        async with agent.run_stream("What is the capital of France?", model_settings=settings) as stream:
            assert "Paris" in await stream.get_output()
        history = stream.all_messages()
        for _ in range(2):  # the second history has a call and its result
            result = await agent.run(
                "Classify: I love it!",
                message_history=history,
                output_type=Sentiment,
                model_settings=settings,
            )
            assert isinstance(result.output, Sentiment)
            history = result.all_messages()


asyncio.run(main())
