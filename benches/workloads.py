"""The requests of each workload, and what counts as its work."""

import json
import random
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

import pictures
from client import Completion, Conversation, Embedding, Json, Ranking, Reply, Task

TASKS = [
    "Write a long, detailed tutorial for beginners based on this passage.",
    "Write a long story in which a student learns what this passage teaches.",
    "Write ten exam questions about this passage, each with a full answer.",
    "Write a long essay on why the subject of this passage matters.",
]
RECORD: Json = {
    "type": "object",
    "properties": {
        "main_subject": {"type": "string", "maxLength": 40},
        "intended_audience": {"enum": ["beginner", "intermediate", "expert"]},
        "contains_code_example": {"type": "boolean"},
        "difficulty_from_one_to_five": {"enum": [1, 2, 3, 4, 5]},
        "most_important_keyword": {"type": "string", "maxLength": 20},
    },
    "additionalProperties": False,
}
RECORD["required"] = list(RECORD["properties"])


class Prose:
    """Random passages of a corpus."""

    def __init__(self, text: str, seed: str) -> None:
        self.words = text.split()
        self.random = random.Random(seed)

    @cached_property
    def plain_words(self) -> list[str]:
        return [word for word in self.words if re.fullmatch(r"[^\W\d_]+[,.]?", word)]

    def cut(self, source: list[str], words: int) -> str:
        start = self.random.randrange(len(source) - words)
        return " ".join(source[start : start + words])

    def passage(self, words: int) -> str:
        return self.cut(self.words, words)

    def plain(self, words: int) -> str:
        """Without code and tables, whose signs would overflow an encoder's 512 tokens."""
        return self.cut(self.plain_words, words)

    def task(self, words: int) -> str:
        return f"{self.passage(words)}\n\n{self.random.choice(TASKS)}"


def single(prose: Prose) -> list[Task]:
    return [Conversation([prose.task(15)], 128) for _ in range(3)]


def chat(prose: Prose) -> list[Task]:
    pick = prose.random.randint
    return [Conversation([prose.task(pick(20, 120))], pick(32, 128)) for _ in range(32)]


def shared(prose: Prose) -> list[Task]:
    system = f"Answer with the help of this manual.\n\n{prose.passage(450)}"
    return [Conversation([prose.task(12)], 48, system) for _ in range(32)]


def turns(prose: Prose) -> list[Task]:
    return [Conversation([prose.task(n) for n in (100, 15, 15)], 40) for _ in range(8)]


def long(prose: Prose) -> list[Task]:
    return [Conversation([prose.task(2200)], 4)]


def extract(prose: Prose) -> list[Task]:
    schema = {"name": "record", "schema": RECORD}
    options = {"temperature": 0, "response_format": {"type": "json_schema", "json_schema": schema}}
    prompts = [f"{prose.passage(40)}\n\nDescribe this passage in JSON." for _ in range(16)]
    return [Conversation([prompt], 200, options=options) for prompt in prompts]


def edit(prose: Prose) -> list[Task]:
    order = "Copy this text word for word, and correct any spelling mistakes:"
    prompts = [f"{order}\n\n{prose.passage(100)}" for _ in range(3)]
    return [Conversation([prompt], 128, options={"temperature": 0}) for prompt in prompts]


def look(width: int, height: int, prose: Prose) -> list[Task]:
    url = pictures.as_png_url(pictures.draw(prose.random, width, height))
    image = {"type": "image_url", "image_url": {"url": url}}
    question = {"type": "text", "text": "Describe this picture in detail."}
    return [Conversation([[image, question]], 16, options={"temperature": 0})]


def embed(requests: int, texts: int, words: int, prose: Prose) -> list[Task]:
    return [Embedding([prose.plain(words) for _ in range(texts)]) for _ in range(requests)]


def rerank(requests: int, documents: int, words: int, prose: Prose) -> list[Task]:
    return [
        Ranking(prose.plain(8), [prose.plain(words) for _ in range(documents)])
        for _ in range(requests)
    ]


def translate(prose: Prose) -> list[Task]:
    return [Completion(f"translate English to German: {prose.plain(15)}", 32) for _ in range(64)]


def summarize(prose: Prose) -> list[Task]:
    return [Completion(f"summarize: {prose.plain(300)}", 32) for _ in range(16)]


def output_tokens(replies: list[Reply]) -> int:
    return sum(reply.output_tokens for reply in replies)


def prompt_tokens(replies: list[Reply]) -> int:
    return sum(reply.prompt_tokens for reply in replies)


def valid_records(replies: list[Reply]) -> int:
    return sum(set(json.loads(reply.text)) == set(RECORD["required"]) for reply in replies)


def inputs(replies: list[Reply]) -> int:
    return sum(reply.inputs for reply in replies)


@dataclass
class Workload:
    build: Callable[[Prose], list[Task]]
    clients: int
    vnni_floor: float
    avx2_floor: float
    work: Callable[[list[Reply]], int] = output_tokens
    warm_up: Task = field(default_factory=lambda: Conversation(["Hello."], 8))


CHAT_WORKLOADS = {
    "single": Workload(single, 1, 1.1, 1.1),
    "chat": Workload(chat, 16, 2.5, 1.8),
    "shared": Workload(shared, 16, 3.5, 3),
    "turns": Workload(turns, 8, 2.5, 1.8),
    "long": Workload(long, 1, 1.7, 1.2, prompt_tokens),
    "extract": Workload(extract, 8, 3, 2.2, valid_records),
    "edit": Workload(edit, 1, 2, 1.4),
}

# Each pair of these needs its own kind of model.
EMBED, RANK, T5 = Embedding(["Hello."]), Ranking("Hello?", ["Hello."]), Completion("Hello.", 8)
WORKLOADS = CHAT_WORKLOADS | {
    "image-small": Workload(partial(look, 512, 128), 1, 1.5, 1.5, inputs),
    "image-large": Workload(partial(look, 4032, 3024), 1, 1.5, 1.5, inputs),
    "embed-small": Workload(partial(embed, 512, 1, 12), 16, 1.5, 1.5, inputs, EMBED),
    "embed-large": Workload(partial(embed, 6, 16, 180), 2, 1.5, 1.5, inputs, EMBED),
    "rerank-small": Workload(partial(rerank, 32, 8, 20), 8, 1.5, 1.5, inputs, RANK),
    "rerank-large": Workload(partial(rerank, 3, 32, 180), 1, 1.5, 1.5, inputs, RANK),
    "t5-small": Workload(translate, 16, 1.5, 1.5, output_tokens, T5),
    "t5-large": Workload(summarize, 8, 1.5, 1.5, prompt_tokens, T5),
}
