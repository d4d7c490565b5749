"""A tool round trip with OpenAI's client, on a model whose template has no tools."""

from typing import Literal

import openai
from openai.types.chat import ChatCompletionMessageParam
from pydantic import BaseModel


class Weather(BaseModel):
    """The weather in a city."""

    city: Literal["Paris", "Rome"]


TOOLS = [openai.pydantic_function_tool(Weather, name="weather")]


def test_a_call_streams_and_its_result_is_used(client: openai.OpenAI) -> None:
    messages: list[ChatCompletionMessageParam] = [
        {"role": "user", "content": "How warm is it in Paris?"}
    ]
    with client.chat.completions.stream(
        model="any",
        messages=messages,
        tools=TOOLS,
        tool_choice="required",
        parallel_tool_calls=False,
        temperature=0,
    ) as stream:
        choice = stream.get_final_completion().choices[0]
    [call] = choice.message.tool_calls or []
    assert choice.finish_reason == "tool_calls"
    assert call.function.parsed_arguments == Weather(city="Paris")

    messages += [
        choice.message.model_dump(),  # type: ignore[list-item]
        {"role": "tool", "tool_call_id": call.id, "content": "It is 23 degrees."},
    ]
    reply = client.chat.completions.create(
        model="any",
        messages=messages,
        tools=TOOLS,
        tool_choice="none",
        temperature=0,
        max_tokens=30,
    )
    assert "23" in (reply.choices[0].message.content or "")


def test_a_greeting_calls_nothing(client: openai.OpenAI) -> None:
    reply = client.chat.completions.create(
        model="any",
        messages=[{"role": "user", "content": "Hello!"}],
        tools=TOOLS,
        temperature=0,
        max_tokens=8,
    )
    assert reply.choices[0].message.content and reply.choices[0].message.tool_calls is None
