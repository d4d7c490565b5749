"""A server for the official clients to talk to."""

from collections.abc import Iterator

import pytest
from server import serve


@pytest.fixture(scope="session")
def url() -> Iterator[str]:
    with serve() as (url, _):
        yield url
