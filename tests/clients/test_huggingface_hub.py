"""Hugging Face's own client."""

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

PROMPT = "The capital of France is"


def test_text_streams_with_details(url: str) -> None:
    client = InferenceClient(url)
    events = list(client.text_generation(PROMPT, max_new_tokens=2, stream=True, details=True))
    assert [event.token.text for event in events] == [" Paris", "."]
    assert events[-1].details and events[-1].details.finish_reason == "length"


def test_text_comes_whole(url: str) -> None:
    client = InferenceClient(url)
    assert client.text_generation(PROMPT, stop=["."], return_full_text=False) == " Paris."


def test_a_chat_streams(url: str) -> None:
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    chunks = InferenceClient(base_url=url).chat_completion(
        messages, temperature=0, max_tokens=7, stream=True
    )
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == "The capital of France is Paris."


def test_a_refusal_in_a_stream_has_its_class(url: str) -> None:
    client = InferenceClient(url)
    with pytest.raises(ValidationError, match="temperature"):
        list(client.text_generation(PROMPT, temperature=-1, stream=True))


def test_details_have_the_prompt_and_the_other_replies(url: str) -> None:
    reply = InferenceClient(url).text_generation(
        PROMPT, max_new_tokens=2, details=True, decoder_input_details=True, best_of=2, top_k=5
    )
    assert reply.details and len(reply.details.best_of_sequences or []) == 1
    assert "".join(token.text for token in reply.details.prefill) == PROMPT


def test_an_unknown_adapter_is_refused(url: str) -> None:
    with pytest.raises(ValidationError, match="adapter_id"):
        InferenceClient(url).text_generation(PROMPT, adapter_id="nobody/nothing")


def test_the_endpoint_describes_itself(url: str) -> None:
    client = InferenceClient(url, provider="hf-inference")
    assert client.health_check()
    assert client.get_endpoint_info()["max_best_of"] == 2
