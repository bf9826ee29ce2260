"""A seeded schedule of swaps and faults under traffic, against a real server process.

A sound checkpoint's weights all equal its step, so any answer can be checked from the step that it
names: mixed weights, another caller's row and a damaged checkpoint all show.
"""

import collections
import contextlib
import json
import math
import os
import random
import threading
import time

import grpc
import numpy as np
import psutil
import pytest

from heartbeat.threads import in_daemon_thread
from tests.predictor.graphs import checkpoint
from tests.processes import PATIENCE, wait_for
from tests.runner.serve.cluster import Cluster
from tests.runner.serve.servers import MODEL, new_run, on_task, request, save, serving_process

SEED = int(os.environ.get("SOAK_SEED", "0"))
MEGABYTES_ALLOWED = 10


class Callers:
    """Ask over both protocols, and check every answer. None may fail outside an outage."""

    def __init__(self, server):
        self.weights = collections.defaultdict(set)
        """What each step may answer with."""
        self.last = None
        self.outages = 0
        """Odd while one lasts."""
        self.counts = []
        self._server, self._done = server, threading.Event()
        self._threads = []

    def __enter__(self):
        for number, ask in enumerate([self._rest] * 4 + [self._grpc] * 2):
            self._threads.append(
                in_daemon_thread("caller", lambda n=number, a=ask: self._call(n, a))
            )
        return self

    def __exit__(self, *exception):
        self._done.set()
        for thread in self._threads:
            thread.result(PATIENCE)

    def await_answer(self, step, weight):
        def answered():
            for thread in self._threads:
                if thread.done():
                    thread.result()
            return self.last == (step, weight)

        self.last = None
        wait_for(answered, f"an answer from step {step}")

    def _rest(self, row, connection):
        status, reply, step = self._server.post({"instances": [row]}, connection=connection)
        return (step, reply["predictions"][0]) if status == 200 else (None, (status, reply))

    def _grpc(self, row, connection):
        try:
            reply = self._server.stub.Predict(request(x=np.array([row], "f")), PATIENCE)
        except grpc.RpcError as error:
            return None, error
        return reply.model_spec.version.value, list(reply.outputs["y"].float_val)

    def _call(self, number, ask):
        chance, counts = random.Random(f"{SEED}/{number}"), collections.Counter()
        self.counts.append(counts)
        with contextlib.closing(self._server.connect()) as connection:
            while not self._done.wait(chance.uniform(0, 0.02)):
                row, before = [chance.randrange(100), chance.randrange(100)], self.outages
                step, answer = ask(row, connection)
                if step is None:
                    assert before % 2 or self.outages != before, answer
                    counts["refused"] += 1
                    continue
                weight = answer[0] / (sum(row) + 1)
                assert answer[0] == answer[1] and weight in self.weights[step], (step, row, answer)
                self.last = step, weight
                counts["answered"] += 1


class Soak:
    """A trainer, and the faults. Each leaves the server answering from `self.step`."""

    def __init__(self, root, server, callers, cluster):
        self.train, self.scratch = root / "train", root / "scratch"
        self.server, self.callers, self.cluster = server, callers, cluster
        self.chance = random.Random(SEED)
        self.step = self.weight = self.highest = 1

    def _write(self, value=None, step=None):
        """The data and index files of a new checkpoint, not yet in the run."""
        if step is None:
            step = self.highest = self.highest + 1
        save(self.scratch, step, value)
        return step, sorted(self.scratch.iterdir())

    def _land(self, paths):
        for path in paths:
            os.replace(path, self.train / path.name)

    def _serve(self, step, weight, paths):
        self.callers.weights[step].add(weight)
        self._land(paths)
        self._await(step, weight)

    def _await(self, step, weight):
        self.callers.await_answer(step, weight)
        self.step, self.weight = step, weight
        self._delete(lambda name: not name.startswith(f"ckpt-{step:08d}"))

    def _delete(self, chosen=lambda name: True):
        for path in sorted(self.train.iterdir(), reverse=True):
            if chosen(path.name):
                path.unlink()

    def _refused(self, step, paths):
        self._land(paths)
        self.server.rejection(step)
        self._await(self.step, self.weight)

    def swap(self):
        step, paths = self._write()
        self._serve(step, step, paths)

    def truncated(self):
        step, (data, index) = self._write()
        data.write_bytes(data.read_bytes()[: self.chance.randrange(data.stat().st_size)])
        self._refused(step, [data, index])

    def bit_flipped(self):
        step, paths = self._write()
        # The index ends in padding that nothing reads.
        path = self.chance.choice(paths)
        content = bytearray(path.read_bytes())
        content[self.chance.randrange(24)] ^= 1 << self.chance.randrange(8)
        path.write_bytes(content)
        self._refused(step, paths)

    def nan_weights(self):
        self._refused(*self._write(math.nan))

    def another_model(self):
        self.highest += 1
        weights = {"w": np.ones((3, 2), "f"), "b": np.ones(2, "f")}
        checkpoint(self.scratch / f"ckpt-{self.highest:08d}", weights)
        self._refused(self.highest, sorted(self.scratch.iterdir()))

    def data_arrives_late(self):
        step, (data, index) = self._write()
        self._land([index])
        self.server.rejection(step)
        self._serve(step, step, [data])

    def overwritten(self):
        step, paths = self._write(self.weight + 0.5, self.step)
        self._serve(step, self.weight + 0.5, paths)

    def deleted_as_it_loads(self):
        step, paths = self._write()
        self.callers.weights[step].add(step)
        self._land(paths)
        time.sleep(self.chance.uniform(0, 0.03))
        self._delete()
        self.swap()

    def trainer_goes_back(self):
        step = self.chance.randrange(self.step)
        weight = max(self.callers.weights[step], default=step) + 0.5
        self._delete()
        self._serve(step, weight, self._write(weight, step)[1])
        self.swap()

    def bad_request(self):
        bodies = b"{", {"inputs": [[1]]}, {"inputs": [9], "signature_name": "lookup"}, b"[" * 9999
        assert self.server.post(self.chance.choice(bodies))[0] == 400

    def caller_hangs_up(self):
        body = json.dumps({"instances": [[1, 1]]})
        length = len(body) + self.chance.randrange(2)
        with contextlib.closing(self.server.connect()) as connection:
            connection.request("POST", MODEL + ":predict", body, {"Content-Length": str(length)})

    @contextlib.contextmanager
    def _outage(self):
        """The trainer has deleted every checkpoint, so only the server's pin can end this."""
        self._delete()
        self.callers.outages += 1
        rebuilds = self.server.metric("session_rebuilds_total")
        yield self.chance.randrange(2)
        wait_for(lambda: self.server.metric("session_rebuilds_total") > rebuilds, "a rebuild")
        wait_for(self.server.is_ready, "recovery")
        self.callers.await_answer(self.step, self.weight)
        self.callers.outages += 1

    def worker_frozen(self):
        with self._outage() as task:
            self.cluster.freeze(task)
            wait_for(lambda: not self.server.is_ready(), "readiness to drop")
            self.cluster.thaw(task)

    def worker_killed(self):
        with self._outage() as task:
            self.cluster.kill(task)
            wait_for(lambda: not self.server.is_ready(), "readiness to drop")
            self.cluster.start(task)

    def worker_restarted(self):
        with self._outage() as task:
            self.cluster.kill(task)
            self.cluster.start(task)


FAULTS = (
    Soak.truncated,
    Soak.bit_flipped,
    Soak.nan_weights,
    Soak.another_model,
    Soak.data_arrives_late,
    Soak.overwritten,
    Soak.deleted_as_it_loads,
    Soak.trainer_goes_back,
    Soak.bad_request,
    Soak.caller_hangs_up,
)
WORKER_FAULTS = Soak.worker_frozen, Soak.worker_killed, Soak.worker_restarted


def soak(root, swaps, rounds, worker_rounds=0):
    """Each of `rounds` has every fault once. Levels halfway are compared with the last."""
    run = new_run(root, 1, graph=on_task(1) if worker_rounds else None)
    faults = [*FAULTS * rounds, *WORKER_FAULTS * worker_rounds]
    schedule = [Soak.swap] * swaps + faults
    random.Random(SEED).shuffle(schedule)
    with contextlib.ExitStack() as stack:
        flags, cluster = [f"--ckpt_dir={run}"], None
        if worker_rounds:
            cluster = stack.enter_context(Cluster(2))
            flags += [f"--tf_master={cluster.target}"]
            flags += ["--heartbeat_interval=0.3", "--heartbeat_timeout=3"]
        server = stack.enter_context(serving_process(*flags))
        process = psutil.Process(server.process.popen.pid)
        began, levels, callers = time.monotonic(), [], Callers(server)
        callers.weights[1].add(1)
        with callers:
            trainer = Soak(run, server, callers, cluster)
            for event in schedule:
                event(trainer)
                levels.append(
                    (process.memory_info().rss / 1e6, process.num_threads(), process.num_fds())
                )
            trainer.swap()
        swapped = server.metric("swaps_total")
        wait_for(lambda: len(list(run.glob("serve_pins/*/*/*.index"))) == 1, "a single pin")
        assert server.process.stop() == 0
        assert "Traceback" not in server.process.output

    sixth = len(levels) // 6
    early, late = np.median(levels[2 * sixth : 3 * sixth], 0), np.median(levels[-sixth:], 0)
    counts = sum(callers.counts, collections.Counter())
    print(
        f"\nserve soak, seed {SEED}, {'two worker tasks' if cluster else 'local'}: "
        f"{swapped:.0f} swaps and {len(faults)} faults ({3 * worker_rounds} of a worker) "
        f"in {time.monotonic() - began:.0f} s; {counts['answered']} answers, all right; "
        f"{counts['refused']} requests failed during outages, and none otherwise; "
        + ", ".join(
            f"{name} {before:.0f} -> {after:.0f}"
            for name, before, after in zip(
                ("MB", "threads", "descriptors"), early, late, strict=True
            )
        )
    )
    assert swapped >= swaps
    assert (late - early <= [MEGABYTES_ALLOWED, 3, 3]).all()


def test_a_short_soak(tmp_path):
    soak(tmp_path, swaps=40, rounds=2)


@pytest.mark.soak
@pytest.mark.parametrize(("swaps", "rounds", "worker_rounds"), [(1000, 20, 0), (200, 4, 6)])
def test_a_soak_gives_right_answers_and_ends_level(tmp_path, capsys, swaps, rounds, worker_rounds):
    with capsys.disabled():
        soak(tmp_path, swaps, rounds, worker_rounds)
