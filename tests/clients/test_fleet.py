"""Two replicas behind vllm-router, on loopback. `pytest -s` prints the figures."""

import random
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Event
from urllib.request import urlopen

import openai
from server import serve

TENANTS = 8
CLIENTS = 2
# The pool holds the prompts of six tenants, so the fleet holds all only if it divides them.
REPLICA = "--max-batch-total-tokens 1024 --graceful-termination-timeout 60"
ROUTER = "--worker-startup-check-interval 1 --health-check-interval-secs 1 --log-level error"
WORDS = "red green blue cat dog bird house tree river stone cloud road bread salt door lamp"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def wait_until(holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with suppress(OSError):
            if holds():
                return
        time.sleep(0.05)
    raise TimeoutError


def metric(url: str, series: str) -> float:
    with urlopen(f"{url}/metrics") as answer:
        found = re.search(rf"^{series} (.+)$", answer.read().decode(), re.MULTILINE)
    return float(found[1]) if found else 0


@contextmanager
def router(policy: str, replicas: list[str]) -> Iterator[openai.OpenAI]:
    """Yields a client of it that never retries."""
    port, program = free_port(), Path(sys.executable).with_name("vllm-router")
    flags = f"{ROUTER} --policy {policy} --port {port} --prometheus-port {free_port()}".split()
    with subprocess.Popen([str(program), *flags, "--worker-urls", *replicas]) as process:
        try:
            url = f"http://127.0.0.1:{port}"
            wait_until(lambda: urlopen(f"{url}/health").close() is None)
            yield openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=120)
        finally:
            process.kill()


def ask(client: openai.OpenAI, tenant: int, question: int) -> None:
    """Streams an answer to its end. Each tenant has a long system prompt of its own."""
    manual = " ".join(random.Random(tenant).choices(WORDS.split(), k=140))
    stream = client.chat.completions.create(
        model="tgi",
        messages=[
            {"role": "system", "content": f"{tenant}: {manual}"},
            {"role": "user", "content": f"Question {question}"},
        ],
        max_tokens=6,
        stream=True,
    )
    assert any(choice.finish_reason for chunk in list(stream) for choice in chunk.choices)


def hit_rate(policy: str) -> float:
    tenants = list(range(TENANTS)) * 8
    random.Random(0).shuffle(tenants)
    with serve(*REPLICA.split()) as (one, _), serve(*REPLICA.split()) as (other, _):
        with router(policy, [one, other]) as client, ThreadPoolExecutor(CLIENTS) as clients:
            list(clients.map(lambda turn: ask(client, turn[1], turn[0]), enumerate(tenants)))
        hits, queries = (
            [metric(url, f"vllm:prefix_cache_{kind}_total") for url in (one, other)]
            for kind in ("hits", "queries")
        )
    print(f"{policy}: {hits} of {queries} prompt tokens, {sum(hits) / sum(queries):.0%}")
    assert all(queries)
    return sum(hits) / sum(queries)


def test_prefix_aware_routing_keeps_the_hit_rate_up() -> None:
    assert hit_rate("cache_aware") > hit_rate("round_robin") + 0.1


def test_a_rolling_restart_fails_no_request() -> None:
    ports, done = [free_port(), free_port()], Event()
    urls = [f"http://127.0.0.1:{port}" for port in ports]

    def start(replica: ExitStack, port: int) -> list[str]:
        flags = f"{REPLICA} --port {port} --shutdown-delay 4".split()
        return replica.enter_context(serve(*flags))[1]

    def keep_asking(client: openai.OpenAI, tenant: int) -> int:
        asked = 0
        while not done.is_set():
            ask(client, tenant, asked)
            asked += 1
        return asked

    def wait_for_traffic(url: str) -> None:
        wait_until(lambda: metric(url, "tgi_request_success") >= 3)

    with ExitStack() as one, ExitStack() as other:
        logs = [start(one, ports[0]), start(other, ports[1])]
        with router("round_robin", urls) as client, ThreadPoolExecutor(4) as clients:
            asking = [clients.submit(keep_asking, client, tenant) for tenant in range(4)]
            try:
                for replica, port, url in zip((one, other), ports, urls, strict=True):
                    wait_for_traffic(url)
                    replica.close()
                    start(replica, port)
                    wait_for_traffic(url)
            finally:
                done.set()
            print(f"{sum(asked.result() for asked in asking)} streams, and none failed")
    assert not [line for log in logs for line in log if "error" in line.lower()]
