"""A server for the official clients to talk to."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from threading import Thread

import pytest

BINARY = Path(__file__).parents[2] / "target/release/tokenloom"
FLAGS = "--model-id HuggingFaceTB/SmolLM2-135M-Instruct --port 0 --n-threads 1 --hostname 127.0.0.1"


@pytest.fixture(scope="session")
def url() -> Iterator[str]:
    with subprocess.Popen([BINARY, *FLAGS.split()], stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr is not None
        try:
            for line in server.stderr:
                sys.stderr.write(line)
                if "Listening on" in line:
                    # A full pipe would block the server.
                    Thread(target=server.stderr.read, daemon=True).start()
                    yield line.split()[-1]
                    return
            pytest.fail("the server ended before it listened")
        finally:
            server.kill()
