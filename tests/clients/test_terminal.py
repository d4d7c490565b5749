"""`tokenloom run`, with a terminal as its client."""

import os
import pty
import re
import select
import signal
from collections.abc import Iterator

import pytest
from server import BINARY

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE_SECONDS = 300
# The line editor turns bracketed paste on when it begins to read.
READY = r"\x1b\[\?2004h.*?> "
CTRL_C, CTRL_D = "\x03", "\x04"


class Terminal:
    def __init__(self, *flags: str) -> None:
        command = [str(BINARY), "run", "--model-id", MODEL, "--n-threads", "1", *flags]
        self.pid, self.fd = pty.fork()
        if self.pid == 0:
            # A background job would pass on that it ignores the signal.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            os.execve(BINARY, command, {**os.environ, "TERM": "xterm"})
        self.code: int | None = None

    def read(self, until: str) -> str:
        shown = b""
        while not re.search(until, shown.decode(errors="replace"), re.DOTALL):
            assert select.select([self.fd], [], [], PATIENCE_SECONDS)[0], shown
            shown += os.read(self.fd, 4096)
        return shown.decode(errors="replace")

    def type(self, keys: str, until: str = READY) -> str:
        os.write(self.fd, keys.encode())
        return self.read(until)

    def end(self, keys: str) -> int:
        os.write(self.fd, keys.encode())
        self.code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.code


@pytest.fixture
def terminal(request: pytest.FixtureRequest) -> Iterator[Terminal]:
    terminal = Terminal(*request.param)
    try:
        yield terminal
    finally:
        if terminal.code is None:
            os.kill(terminal.pid, signal.SIGKILL)
            os.waitpid(terminal.pid, 0)
        os.close(terminal.fd)


def counts(shown: str) -> tuple[int, int]:
    """A turn's prompt tokens, and those of them that were cached."""
    found = re.search(r"(\d+) prompt tokens, (\d+) cached", shown)
    assert found, shown
    return int(found[1]), int(found[2])


@pytest.mark.parametrize("terminal", [["-n", "12", "--max-total-tokens", "128"]], indirect=True)
def test_turns_build_on_each_other_until_they_are_cleared(terminal: Terminal) -> None:
    terminal.read(READY)
    first = terminal.type("What is the capital of France?\r")
    assert "Paris" in first
    assert "may have up to 127 tokens" in terminal.type("word " * 150 + "\r")
    second = terminal.type("And of Italy?\r")
    assert "Rome" in second and counts(second)[1] >= 32
    terminal.type("/clear\r")
    assert counts(terminal.type("What is the capital of France?\r"))[0] == counts(first)[0]
    assert terminal.end(CTRL_D) == 0


@pytest.mark.parametrize("terminal", [["--regex", "Go [a-z ]{30000}"]], indirect=True)
def test_ctrl_c_stops_a_reply_and_then_the_chat(terminal: Terminal) -> None:
    terminal.read(READY)
    for _ in range(2):
        terminal.type("Hi\r", until="Go ")
        assert not re.search("panic|error", terminal.type(CTRL_C))
    assert terminal.end(CTRL_C) == 0


@pytest.mark.parametrize("terminal", [["--regex", "Go [a-z ]{30000}", "Hi"]], indirect=True)
def test_ctrl_c_ends_a_single_reply_by_its_signal(terminal: Terminal) -> None:
    terminal.read("Go ")
    assert terminal.end(CTRL_C) == -signal.SIGINT
