"""Real processes for tests: the `decoder` command, and TensorFlow workers on loopback."""

import contextlib
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.runs import DECODER

PATIENCE = 240


def wait_for(condition, what="the condition", timeout=PATIENCE):
    """Returns the first true value of `condition()`. The timeout only ends a test that failed."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def decoder(*arguments, **options):
    """Runs the command to its end."""
    command = [*DECODER, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE * 2, **options)


def get(url, headers=None):
    """The status and text of a GET."""
    try:
        request = urllib.request.Request(url, headers=headers or {})
        with urllib.request.urlopen(request, timeout=60) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def metric(url, name, path="/metrics", **labels):
    """The sum of the matching samples at `url`, or None if there are none."""
    values = [
        sample.value
        for family in text_string_to_metric_families(get(url + path)[1])
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]
    return sum(values) if values else None


def free_port():
    """The port after it is free too, and the kernel gives neither to an outgoing connection."""
    for port in random.SystemRandom().sample(range(10000, 32000, 2), 100):
        with contextlib.suppress(OSError), socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", port))
            second.bind(("127.0.0.1", port + 1))
            return port
    raise AssertionError("no port is free")


def freeze(pid):
    """Returns once every thread has stopped. On a busy machine they run on after the signal."""

    def has_stopped(thread):
        try:
            return psutil.Process(thread.id).status() == psutil.STATUS_STOPPED
        except psutil.NoSuchProcess:
            return True

    os.kill(pid, signal.SIGSTOP)
    wait_for(lambda: all(map(has_stopped, psutil.Process(pid).threads())), "the process to stop")


class Process:
    """A child whose output is collected as it comes. Leaving its `with` block kills it."""

    def __init__(self, command, **options):
        self.popen = subprocess.Popen(
            [*map(str, command)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            **options,
        )
        self.lines = []
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with self.popen.stdout:
            for line in self.popen.stdout:
                self.lines.append(line)

    @property
    def output(self):
        return "".join(self.lines)

    def expect(self, pattern):
        """Waits until the output matches `pattern`, and returns the match."""

        def search():
            ended = not self._reader.is_alive()
            match = re.search(pattern, self.output)
            assert match or not ended, f"ended without printing {pattern!r}:\n{self.output[-4000:]}"
            return match

        return wait_for(search, repr(pattern))

    def send(self, number):
        if number == signal.SIGSTOP:
            freeze(self.popen.pid)
        else:
            self.popen.send_signal(number)

    def wait(self):
        code = self.popen.wait(PATIENCE)
        self._reader.join(10)
        return code

    def kill(self):
        self.popen.kill()
        self.wait()

    def __enter__(self):
        return self

    def __exit__(self, kind, error, trace):
        self.kill()
        if error:
            print(self.output[-6000:])


class Daemon(Process):
    """The `decoder` command, left running."""

    def __init__(self, *arguments, **options):
        super().__init__([*DECODER, *arguments], **options)

    @property
    def url(self):
        """The address of --metrics_port."""
        return self.expect(r"status and metrics at (\S+)")[1]

    def stop(self):
        self.send(signal.SIGTERM)
        return self.wait()


_WORKER = """
import json, sys
import predictor
from runner.cli import imports
tf = imports.tensorflow()
if sys.argv[3] == "True":
    import lingvo.core.ops
(job, addresses), = json.loads(sys.argv[1]).items()
server = tf.distribute.Server({job: addresses}, job_name=job, task_index=int(sys.argv[2]))
print("worker is up", flush=True)
server.join()
"""


class Worker(Process):
    """One task of a real tf.distribute.Server. `ports` has one port for each task of the job."""

    def __init__(self, ports=None, task=0, job="worker", lingvo_ops=True):
        self.ports = ports or [free_port()]
        cluster = json.dumps({job: [f"localhost:{port}" for port in self.ports]})
        super().__init__([sys.executable, "-c", _WORKER, cluster, task, lingvo_ops])
        self.target = f"grpc://localhost:{self.ports[task]}"

    def __enter__(self):
        try:
            self.expect("worker is up")
        except BaseException:
            self.kill()
            raise
        return self
