"""Tool calls with OpenAI's client and the hub's, on a model whose template has no tools."""

from typing import Literal

import openai
from huggingface_hub import InferenceClient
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


def test_the_hubs_client_reads_a_streamed_call_as_from_tgi(url: str) -> None:
    chunks = InferenceClient(url).chat_completion(
        [{"role": "user", "content": "How warm is it in Paris?"}],
        model="tgi",
        tools=TOOLS,  # type: ignore[call-overload]
        tool_choice="weather",
        tool_prompt="Use a tool.",
        temperature=0,
        stream=True,
    )
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert calls[0].function.name == "weather" and {call.id for call in calls} == {calls[0].id}
    assert "".join(call.function.arguments for call in calls) == '{"city": "Paris"}'
