"""The real binary, on a free port."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Thread

BINARY = Path(__file__).parents[2] / "target/release/tokenloom"
# Variables, so that a test's flags can replace them.
DEFAULTS = {
    "MODEL_ID": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HOSTNAME": "127.0.0.1",
    "PORT": "0",
    "N_THREADS": "1",
    "SHUTDOWN_DELAY": "0",
    "GRACEFUL_TERMINATION_TIMEOUT": "1",
}


@contextmanager
def serve(*flags: str) -> Iterator[tuple[str, list[str]]]:
    """Yields the URL and the lines of the log, which is whole once the block has ended."""
    command, variables = [str(BINARY), *flags], os.environ | DEFAULTS
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr is not None
        log: list[str] = []
        # A full pipe would block the server.
        reader = Thread(target=log.extend, args=[server.stderr])
        try:
            for line in server.stderr:
                log.append(line)
                if listening := re.search(r"Ready. Listening on (http://[\d.:]+)", line):
                    break
            else:
                raise RuntimeError("the server ended before it was ready:\n" + "".join(log))
            reader.start()
            yield listening[1], log
        finally:
            server.terminate()
            if reader.is_alive():
                reader.join()
