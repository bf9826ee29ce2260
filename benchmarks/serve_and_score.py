"""`decoder serve --examples` on SmolLM2: what serving costs the scores, and they the requests."""

import contextlib
import functools
import itertools
import json
import tempfile
import time
from collections.abc import Iterator
from concurrent import futures
from pathlib import Path

import numpy as np

from benchmarks.harness import Result, interleaved
from benchmarks.language.scoring import add_checkpoint, rows, score_of
from benchmarks.peers.language import SMOL, new_prompt
from predictor.models.hugging_face import hub
from tests.processes import Daemon
from tests.runner.serve.servers import PORTS, Client

EXAMPLES, ROUNDS = 128, 2
REQUESTS, ARRIVALS_A_SECOND, PROMPT_TOKENS, NEW_TOKENS = 60, 2.5, 64, 8


def measure() -> Iterator[Result]:
    folder = hub.fetch(SMOL)
    with tempfile.TemporaryDirectory() as scratch:
        alone, joined, examples = (Path(scratch, name) for name in ("alone", "joined", "dev.jsonl"))
        some = itertools.islice(rows(), EXAMPLES)
        examples.write_text("".join(f"{json.dumps(row)}\n" for row in some))
        flags = f"--examples={examples}", "--metrics=loss"
        for run in (alone, joined):
            run.mkdir()
            add_checkpoint(run, folder)
        serving = "serve", "--follow=1", "--version_labels=", *PORTS[:2]
        with (
            Daemon(f"--ckpt_dir={alone}", *flags),
            Daemon(*serving, f"--ckpt_dir={joined}", *flags) as server,
        ):
            one, other = (score_of(run, 1).metrics["loss"] for run in (alone, joined))
            assert abs(one - other) < 1e-5, (one, other)

            def seconds(run: Path) -> float:
                return score_of(run, add_checkpoint(run, folder)).seconds

            found = interleaved(ROUNDS, *(functools.partial(seconds, r) for r in (joined, alone)))
            yield Result("Scoring in an idle server", "The decoder alone", "s", *found)

            client = Client(server.expect(r"REST at (\S+)")[1], None)
            quiet = p95_first_token(client)
            last = [add_checkpoint(joined, folder) for _ in range(3)][-1]
            beside_scoring = p95_first_token(client)
            assert f"step {last} " not in server.output, "scoring ended before the requests did"
    work = "p95 time to the first token, while scoring"
    yield Result(work, "With nothing to score", "s", [beside_scoring], [quiet])


def p95_first_token(client: Client) -> float:
    """The requests come at random times, which are the same at each call."""
    times = np.random.default_rng(0).exponential(1 / ARRIVALS_A_SECOND, REQUESTS).cumsum()
    began = time.perf_counter()

    def first_token(due: float) -> float:
        body = {"prompt": new_prompt(PROMPT_TOKENS), "max_tokens": NEW_TOKENS, "stream": True}
        body |= {"temperature": 0, "ignore_eos": True}
        time.sleep(max(began + due - time.perf_counter(), 0))
        with contextlib.closing(client.connect()) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body))
            reply = connection.getresponse()
            assert reply.readline().startswith(b"data: {")
            waited = time.perf_counter() - began - due
            reply.read()
        return waited

    with futures.ThreadPoolExecutor(REQUESTS) as callers:
        return float(np.percentile(list(callers.map(first_token, times)), 95))
