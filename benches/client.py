"""What one client asks of an OpenAI-compatible server, and how long the answers take."""

import http.client
import json
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Protocol
from urllib.parse import urlsplit

Json = dict[str, Any]


@dataclass
class Reply:
    prompt_tokens: int
    first_token_s: float
    text: str = ""
    output_tokens: int = 0
    gaps_s: list[float] = field(default_factory=list)
    inputs: int = 1


class Task(Protocol):
    def send(self, url: str) -> list[Reply]: ...


@dataclass
class Conversation:
    """User turns that one client sends in order, with the history so far."""

    turns: list[str | list[Json]]
    max_tokens: int
    system: str = "You are a helpful assistant."
    options: Json = field(default_factory=lambda: {"temperature": 0.7, "top_p": 0.95})

    def send(self, url: str) -> list[Reply]:
        messages: list[Json] = [{"role": "system", "content": self.system}]
        replies = []
        for turn in self.turns:
            messages.append({"role": "user", "content": turn})
            body = {"messages": messages, "max_tokens": self.max_tokens} | self.options
            replies.append(stream(url, "/v1/chat/completions", body))
            messages.append({"role": "assistant", "content": replies[-1].text})
        return replies


@dataclass
class Completion:
    prompt: str
    max_tokens: int

    def send(self, url: str) -> list[Reply]:
        body = {"prompt": self.prompt, "max_tokens": self.max_tokens, "temperature": 0}
        return [stream(url, "/v1/completions", body)]


@dataclass
class Embedding:
    texts: list[str]

    def send(self, url: str) -> list[Reply]:
        return [encode(url, "/v1/embeddings", {"input": self.texts}, "data", len(self.texts))]


@dataclass
class Ranking:
    query: str
    documents: list[str]

    def send(self, url: str) -> list[Reply]:
        body = {"query": self.query, "documents": self.documents}
        return [encode(url, "/v1/rerank", body, "results", len(self.documents))]


@contextmanager
def post(url: str, path: str, body: Json) -> Iterator[http.client.HTTPResponse]:
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=900)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", path, json.dumps({"model": "tgi"} | body), headers)
        response = connection.getresponse()
        if response.status != 200:
            raise ValueError(f"HTTP {response.status}: {response.read(200)!r}")
        yield response


def stream(url: str, path: str, body: Json) -> Reply:
    """Asks for a streamed text, and times its chunks."""
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    start = time.perf_counter()
    text, usage, arrivals = "", None, []
    with post(url, path, body) as response:
        for line in response:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            chunk = json.loads(line[5:])
            usage = chunk.get("usage") or usage
            for choice in chunk.get("choices", []):
                if piece := choice["delta"].get("content") if "delta" in choice else choice["text"]:
                    text += piece
                    arrivals.append(time.perf_counter())
    if usage is None:
        raise ValueError("the stream ended without usage")
    first = (arrivals[0] if arrivals else time.perf_counter()) - start
    gaps = [later - earlier for earlier, later in pairwise(arrivals)]
    return Reply(usage["prompt_tokens"], first, text, usage["completion_tokens"], gaps)


def encode(url: str, path: str, body: Json, results: str, inputs: int) -> Reply:
    """Asks for one result for each input, under the key `results`."""
    start = time.perf_counter()
    with post(url, path, body) as response:
        answer = json.load(response)
    if len(answer[results]) != inputs:
        raise ValueError(f"{len(answer[results])} results for {inputs} inputs")
    return Reply(answer["usage"]["total_tokens"], time.perf_counter() - start, inputs=inputs)
