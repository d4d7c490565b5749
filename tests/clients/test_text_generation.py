"""TGI's own client."""

import asyncio

import pytest
from server import serve
from text_generation import AsyncClient, Client
from text_generation.errors import UnknownError, ValidationError
from text_generation.types import Grammar, GrammarType, Message

PROMPT = "The capital of France is"


def test_a_reply_has_every_detail(url: str) -> None:
    reply = Client(url).generate(
        PROMPT, max_new_tokens=2, decoder_input_details=True, top_n_tokens=3, truncate=5
    )
    assert reply.generated_text == " Paris."
    assert "".join(token.text for token in reply.details.prefill) == PROMPT
    assert reply.details.prefill[0].logprob is None
    assert [len(top) for top in reply.details.top_tokens] == [3, 3]


def test_the_best_of_two_comes_with_the_other(url: str) -> None:
    reply = Client(url).generate(PROMPT, max_new_tokens=2, best_of=2, do_sample=True, typical_p=0.9)
    [other] = reply.details.best_of_sequences
    assert other.seed != reply.details.seed


def test_a_grammar_holds(url: str) -> None:
    grammar = Grammar(type=GrammarType.Regex, value=" (Rome|Oslo)")
    reply = Client(url).generate(PROMPT, grammar=grammar)
    assert reply.generated_text in (" Rome", " Oslo")
    assert reply.details.finish_reason == "eos_token"


def test_a_stream_ends_at_its_stop(url: str) -> None:
    async def stream() -> list:
        events = AsyncClient(url).generate_stream(PROMPT, stop_sequences=["."])
        return [event async for event in events]

    events = asyncio.run(stream())
    assert [event.token.text for event in events] == [" Paris", "."]
    assert events[-1].details.finish_reason == "stop_sequence"


def test_a_chat_comes_whole(url: str) -> None:
    messages = [Message(role="user", content="What is the capital of France?")]
    reply = Client(url).chat(messages, temperature=0, max_tokens=7)
    assert reply.choices[0].message.content == "The capital of France is Paris."


def test_a_chat_streams(url: str) -> None:
    messages = [Message(role="user", content="What is the capital of France?")]
    chunks = Client(url).chat(messages, temperature=0, max_tokens=7, stream=True)
    # The client cannot read the `[DONE]` that follows, from TGI either.
    choices = [next(chunks).choices[0] for _ in range(7)]
    assert "".join(choice.delta.content for choice in choices) == "The capital of France is Paris."
    assert choices[-1].finish_reason == "length"


def test_refusals_have_their_class(url: str) -> None:
    with pytest.raises(ValidationError, match="watermark"):
        Client(url).generate(PROMPT, watermark=True)
    with pytest.raises(ValidationError, match="max_new_tokens"):
        list(Client(url).generate_stream(PROMPT, max_new_tokens=99_999))


def test_a_key_is_needed() -> None:
    with serve("--api-key", "Abc", "--max-batch-total-tokens", "256") as (url, _):
        with pytest.raises(UnknownError, match="API key"):
            Client(url).generate(PROMPT)
        client = Client(url, headers={"Authorization": "Bearer Abc"})
        assert client.generate(PROMPT, max_new_tokens=1).generated_text == " Paris"
