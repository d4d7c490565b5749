"""OpenAI's own client."""

from typing import Literal

import openai
import pytest
from openai.types.chat import ChatCompletionMessageParam
from pydantic import BaseModel

QUESTION: list[ChatCompletionMessageParam] = [
    {"role": "user", "content": "What is the capital of France?"}
]


def test_a_chat_streams_with_usage(client: openai.OpenAI) -> None:
    with client.chat.completions.stream(
        model="tgi",
        messages=QUESTION,
        temperature=0,
        max_tokens=7,
        stream_options={"include_usage": True},
    ) as stream:
        pieces = [event.delta for event in stream if event.type == "content.delta"]
        reply = stream.current_completion_snapshot
    assert len(pieces) > 1
    assert "".join(pieces) == "The capital of France is Paris."
    assert reply.choices[0].message.role == "assistant"
    assert reply.usage and reply.usage.completion_tokens == 7


def test_a_completion_streams(client: openai.OpenAI) -> None:
    chunks = client.completions.create(
        model="any", prompt="The capital of France is", temperature=0, max_tokens=2, stream=True
    )
    assert [chunk.choices[0].text for chunk in chunks] == [" Paris", "."]


def test_an_echo_scores_its_prompt(client: openai.OpenAI) -> None:
    prompts = [f"The capital of France is {city}" for city in ("Paris", "Rome")]
    reply = client.completions.create(
        model="any", prompt=prompts, echo=True, logprobs=1, max_tokens=0
    )
    assert [choice.text for choice in reply.choices] == prompts
    paris, rome = (choice.model_dump()["logprobs"]["token_logprobs"] for choice in reply.choices)
    assert paris[0] is None
    assert paris[:-1] == rome[:-1]
    assert paris[-1] > rome[-1]


def test_several_choices_stream_side_by_side(client: openai.OpenAI) -> None:
    with client.chat.completions.stream(
        model="any", messages=QUESTION, n=2, seed=1, temperature=2, max_tokens=4, logprobs=True
    ) as stream:
        first, second = stream.until_done().current_completion_snapshot.choices
    assert first.message.content != second.message.content
    assert second.logprobs and len(second.logprobs.content or []) == 4


def test_a_reply_parses_into_a_class(client: openai.OpenAI) -> None:
    class Capital(BaseModel):
        city: Literal["Paris", "Rome"]

    reply = client.chat.completions.parse(
        model="any", messages=QUESTION, temperature=0, response_format=Capital
    )
    assert reply.choices[0].message.parsed == Capital(city="Paris")


def test_a_refusal_raises_before_the_stream(client: openai.OpenAI) -> None:
    with pytest.raises(openai.UnprocessableEntityError) as refusal:
        client.chat.completions.create(
            model="any", messages=QUESTION, max_tokens=100_000, stream=True
        )
    assert refusal.value.code == "context_length_exceeded"


def test_a_chat_model_embeds_in_base64_and_in_floats(client: openai.OpenAI) -> None:
    texts = ["The weaver sat at her loom.", "A man wove cloth.", "SELECT id FROM users;"]
    packed = client.embeddings.create(model="tgi", input=texts)
    plain = client.embeddings.create(model="tgi", input=texts, encoding_format="float")
    assert [entry.index for entry in packed.data] == [0, 1, 2]
    assert packed.data[2].embedding == pytest.approx(plain.data[2].embedding, abs=1e-6)

    first = packed.data[0].embedding
    same, near, far = (
        sum(a * b for a, b in zip(first, entry.embedding, strict=True)) for entry in packed.data
    )
    assert same == pytest.approx(1) and near > far
