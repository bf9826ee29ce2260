"""The language engine on SmolLM2-135M-Instruct, in turns with its peers."""

import contextlib
import functools
import json
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from pydoc_data.topics import topics

import numpy as np

from benchmarks.harness import Result, interleaved, peak_mb
from benchmarks.language.rates import (
    RATE,
    decode_rate,
    first_token_seconds,
    prompt_rate,
    streams_in_words,
)
from benchmarks.peers import language as peers
from benchmarks.peers.language import NEW_TOKENS, PROMPT_TOKENS, new_prompt
from predictor.generation.requests import Request
from predictor.generation.settings import DTYPES
from predictor.models.hugging_face import hub
from tests.language.support import Running, running
from tests.processes import PATIENCE, Daemon
from tests.runner.serve.servers import PORTS, Client

STATIC_BATCH = 16
REQUESTS, ARRIVALS_A_SECOND = 48, 8
PASSAGES = ("assignment", "binary", "calls", "class", "compound", "exceptions", "import", "try")

Arrival = tuple[float, int, int]
"""When a request comes, the length of its prompt, and that of its answer."""


def measure() -> Iterator[Result]:
    folder = hub.fetch(peers.SMOL)
    with contextlib.ExitStack() as stack:

        def engine(**settings: object) -> Running:
            return stack.enter_context(running(folder, None, cache_mib=None, **settings))

        # Drafts would flatter it, since a small model's greedy text repeats itself.
        engines = {dtype: engine(dtype=dtype, draft_tokens=0) for dtype in DTYPES}
        plain = engines["float32"]
        yield from against_peers(folder, engines)
        yield from by_dtype(engines)
        yield from drafts(plain, engine())
        yield repeated_prefix(plain)
        yield from under_load(folder, plain)


def against_peers(folder: str, engines: dict[str, Running]) -> Iterator[Result]:
    def in_turns(rounds: int, dtype: str, streams: int, *others: Callable[[int], float]) -> list:
        each = functools.partial(decode_rate, engines[dtype]), *others
        return interleaved(rounds, *(functools.partial(one, streams) for one in each))

    for dtype in DTYPES:
        for streams, rounds in ((1, 21 if dtype == "float32" else 5), (16, 3)):
            work = f"Decode, {dtype}, {streams_in_words(streams)}"
            llama_cpp = functools.partial(peers.llama_cpp_decode, peers.smol_gguf(folder, dtype))
            ours, theirs = in_turns(rounds, dtype, streams, llama_cpp)
            yield Result(work, "llama.cpp", RATE, ours, theirs, True)
            if streams == 1:
                size = engines[dtype].model.architecture.weight_bytes(dtype)
                limit = [peers.memory_bandwidth() / size]
                yield Result(work, "The limit of the memory's bandwidth", RATE, ours, limit, True)
        found = interleaved(
            3,
            functools.partial(prompt_rate, engines[dtype], 1500),
            functools.partial(peers.llama_cpp_prompt, peers.smol_gguf(folder, dtype), 1500),
        )
        yield Result(f"A prompt of 1,500, {dtype}", "llama.cpp", RATE, *found, True)
    with (
        peers.in_python("ctranslate2", folder) as one,
        peers.in_python("transformers", folder) as other,
    ):
        for streams in (1, 16):
            ours, *theirs = in_turns(5, "float32", streams, one, other)
            work = f"Decode, float32, {streams_in_words(streams)}"
            for name, samples in zip(("CTranslate2", "transformers"), theirs, strict=True):
                yield Result(work, name, RATE, ours, samples, True)


def step_rate(engine: Running, prompts: Sequence[Sequence[int]]) -> float:
    """The cache holds each stream's prompt, so all of them start at once."""
    times: list[float] = []
    requests, streams = [Request(prompt, 8) for prompt in prompts], len(prompts)
    found = engine.submit(requests, lambda: times.append(time.perf_counter()))
    assert all(each.ended.result(PATIENCE) and each.reused == PROMPT_TOKENS for each in found)
    return peers.rate(times[::streams], streams)


def whole_rate(engine: Running, streams: int) -> float:
    """With the time to read their prompts."""
    began = time.perf_counter()
    engine.complete(*(Request(new_prompt(), NEW_TOKENS) for _ in range(streams)))
    return streams * NEW_TOKENS / (time.perf_counter() - began)


def perplexity(engine: Running) -> float:
    texts = (engine.tokenizer.encode(topics[name])[:512] for name in PASSAGES)
    found = engine.complete(*(Request(ids, 0, scored_from=1) for ids in texts))
    return math.exp(-statistics.fmean(t.logprob for each in found for t in each.prompt_tokens))


def by_dtype(engines: dict[str, Running]) -> Iterator[Result]:
    prompts = [new_prompt(PROMPT_TOKENS + 1) for _ in range(32)]
    for engine in engines.values():
        engine.complete(*(Request(prompt, 1) for prompt in prompts))
    measures: dict[str, Callable[[Running], float]] = {
        f"A step of {size}": functools.partial(step_rate, prompts=prompts[:size])
        for size in (1, 4, 8, 16, 32)
    }
    measures["Reading a prompt"] = functools.partial(prompt_rate, tokens=257)
    for size in (1, 32):
        measures[f"Whole requests, {size} at once"] = functools.partial(whole_rate, streams=size)
    for work, of in measures.items():
        # The machine's noise is larger than these differences, so short measures get many rounds.
        rounds = 5 if work.startswith("Whole") else 21
        wide, *narrow = interleaved(rounds, *(functools.partial(of, e) for e in engines.values()))
        for dtype, samples in zip(DTYPES[1:], narrow, strict=True):
            yield Result(f"{work}, {dtype}", "Our float32", RATE, samples, wide, True)
    wide, *narrow = ([perplexity(each)] for each in engines.values())
    for dtype, samples in zip(DTYPES[1:], narrow, strict=True):
        yield Result(f"Perplexity, {dtype}", "Our float32", "per token", samples, wide)


def drafts(plain: Running, drafting: Running) -> Iterator[Result]:
    passage = " ".join(topics["pass"].split() + topics["global"].split()[:90])
    for work, text in (
        ("Quoting a passage", f"Repeat this text exactly:\n\n{passage}"),
        ("Telling a story", "Tell a short story about a lighthouse keeper."),
    ):
        request = Request(
            plain.tokenizer.from_messages([{"role": "user", "content": text}]).ids, 128
        )
        answers = set()

        def rate(engine: Running, request: Request = request, answers: set = answers) -> float:
            times: list[float] = []
            (found,) = engine.submit([request], lambda: times.append(time.perf_counter()))
            found.ended.result(PATIENCE)
            answers.add(found.text)
            return (len(found.tokens) - 1) / (time.perf_counter() - times[0])

        ours, theirs = interleaved(
            3, *(functools.partial(rate, each) for each in (drafting, plain))
        )
        assert len(answers) == 1, answers
        yield Result(f"{work}, with drafts", "Without", RATE, ours, theirs, True)


def repeated_prefix(engine: Running) -> Result:
    first, second = [], []
    for _ in range(3):
        prefix = new_prompt(1000)
        for samples in (first, second):
            samples.append(first_token_seconds(engine, prefix + new_prompt(10)))
    return Result("First token after a repeated prefix", "The first time", "s", second, first)


def arrivals() -> list[Arrival]:
    """They come faster than they can be answered. Lengths have a long tail, as in chats."""
    random = np.random.default_rng(0)
    times = random.exponential(1 / ARRIVALS_A_SECOND, REQUESTS).cumsum()
    prompts, answers = (
        random.lognormal(math.log(median), 1, REQUESTS).clip(4, 256).astype(int).tolist()
        for median in (64, 32)
    )
    return list(zip(times.tolist(), prompts, answers, strict=True))


def as_they_come(ask: Callable[[list[int], int], object]) -> float:
    began = time.perf_counter()

    def when_due(arrival: Arrival) -> None:
        time.sleep(max(began + arrival[0] - time.perf_counter(), 0))
        ask(new_prompt(arrival[1]), arrival[2])

    with futures.ThreadPoolExecutor(REQUESTS) as callers:
        list(callers.map(when_due, arrivals()))
    return sum(each[2] for each in arrivals()) / (time.perf_counter() - began)


def in_static_batches(engine: Running) -> float:
    """On the same programs. A batch takes what waits, padded to its longest prompt and answer."""
    began, waiting = time.perf_counter(), arrivals()
    while waiting:
        time.sleep(max(began + waiting[0][0] - time.perf_counter(), 0))
        count = sum(began + each[0] <= time.perf_counter() for each in waiting[:STATIC_BATCH]) or 1
        batch, waiting = waiting[:count], waiting[count:]
        _, width, steps = map(max, zip(*batch, strict=True))
        engine.complete(*(Request(new_prompt(width), steps) for _ in batch))
    return sum(each[2] for each in arrivals()) / (time.perf_counter() - began)


@contextlib.contextmanager
def server(folder: str) -> Iterator[tuple[Client, Daemon]]:
    with Daemon("serve", f"--ckpt_dir={folder}", *PORTS[:2], "--draft_tokens=0") as process:
        process.expect("serving step")
        yield Client(process.expect(r"REST at (\S+)")[1], None), process


def under_load(folder: str, engine: Running) -> Iterator[Result]:
    starts = []
    for _ in range(3):
        began = time.perf_counter()
        with server(folder):
            starts.append(time.perf_counter() - began)
    with server(folder) as (client, process):

        def over_http(prompt: list[int], most: int) -> None:
            body = {"prompt": prompt, "max_tokens": most, "temperature": 0, "ignore_eos": True}
            with contextlib.closing(client.connect()) as connection:
                connection.request("POST", "/v1/completions", json.dumps(body | {"stream": True}))
                assert connection.getresponse().read().endswith(b"data: [DONE]\n\n")

        direct, http = interleaved(
            2,
            lambda: as_they_come(lambda prompt, most: engine.complete(Request(prompt, most))),
            lambda: as_they_come(over_http),
        )
        peak = peak_mb(process.popen.pid)
    work = "Mixed lengths at random times"
    yield Result(work, "Static batches", RATE, direct, [in_static_batches(engine)], True)
    yield Result(f"{work}, streamed over HTTP", "The engine alone", RATE, http, direct, True)
    yield Result("A second start, to readiness", "The aim", "s", starts, [15])
    architecture = engine.model.architecture
    cache = engine.capacity.blocks * architecture.block_bytes("float32")
    allowed = (2 * architecture.weight_bytes("float32") + cache) / 1e6
    yield Result(
        "Peak memory under that load", "Twice the weights, and the cache", "MB", [peak], [allowed]
    )
