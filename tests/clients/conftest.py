"""A server for the official clients to talk to."""

from collections.abc import Iterator

import openai
import pytest
from server import serve


@pytest.fixture(scope="session")
def url() -> Iterator[str]:
    with serve() as (url, _):
        yield url


@pytest.fixture
def client(url: str) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
