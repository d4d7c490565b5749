"""Anthropic's own client."""

import anthropic
import pytest
from anthropic.types import Message, MessageParam, ToolParam
from test_tools import Weather

GREEDY = {"temperature": 0}


@pytest.fixture
def client(url: str) -> anthropic.Anthropic:
    return anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0)


def test_a_message_ends_at_a_stop_sequence_and_was_counted(client: anthropic.Anthropic) -> None:
    messages: list[MessageParam] = [{"role": "user", "content": "What is the capital of France?"}]
    message = client.messages.create(
        model="any", messages=messages, max_tokens=20, stop_sequences=[" is"], extra_body=GREEDY
    )
    [block] = Message.model_validate(message.to_dict()).content
    assert block.type == "text" and block.text == "The capital of France"
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", " is")
    count = client.messages.count_tokens(model="any", messages=messages).input_tokens
    assert count == message.usage.input_tokens + (message.usage.cache_read_input_tokens or 0)


def test_a_call_streams_and_its_result_is_used(client: anthropic.Anthropic) -> None:
    messages: list[MessageParam] = [{"role": "user", "content": "How warm is it in Paris?"}]
    tool: ToolParam = {"name": "weather", "input_schema": Weather.model_json_schema()}
    with client.messages.stream(
        model="any",
        messages=messages,
        max_tokens=32_000,
        tools=[tool],
        tool_choice={"type": "tool", "name": "weather"},
        extra_body=GREEDY,
    ) as stream:
        message = stream.get_final_message()
    [call] = message.content
    assert message.stop_reason == "tool_use"
    assert call.type == "tool_use" and call.input == {"city": "Paris"}

    messages += [
        {"role": "assistant", "content": [call]},
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": call.id, "content": "It is 23 degrees."}
            ],
        },
    ]
    answer = client.messages.create(
        model="any", messages=messages, max_tokens=30, extra_body=GREEDY
    )
    assert answer.content[0].type == "text" and "23" in answer.content[0].text


def test_a_refusal_raises_before_the_stream(client: anthropic.Anthropic) -> None:
    with pytest.raises(anthropic.BadRequestError, match="`messages`"):
        client.messages.create(model="any", messages=[], max_tokens=1, stream=True)
