"""Real tf.distribute.Server tasks that restart at once, being forked with TensorFlow imported."""

import importlib
import multiprocessing
import os
import signal

from tests.processes import PATIENCE, free_port, freeze

_CONTEXT = multiprocessing.get_context("forkserver")


def _work(ports, task, up, lingvo_ops):
    import tensorflow as tf

    if lingvo_ops:
        importlib.import_module("predictor")
        importlib.import_module("lingvo.core.ops")
    cluster = {"worker": [f"localhost:{port}" for port in ports]}
    server = tf.distribute.Server(cluster, job_name="worker", task_index=task)
    up.send(True)
    server.join()


class Cluster:
    """Leaving its `with` block kills the tasks."""

    def __init__(self, tasks, lingvo_ops=False):
        self._lingvo_ops = lingvo_ops
        _CONTEXT.set_forkserver_preload(["tensorflow"])
        self._ports = [free_port() for _ in range(tasks)]
        self._processes = {}
        self.target = f"grpc://localhost:{self._ports[0]}"

    def start(self, task):
        ours, theirs = _CONTEXT.Pipe(duplex=False)
        process = _CONTEXT.Process(
            target=_work, args=(self._ports, task, theirs, self._lingvo_ops), daemon=True
        )
        with ours:
            with theirs:
                process.start()
            self._processes[task] = process
            assert ours.poll(PATIENCE) and ours.recv()

    def kill(self, task):
        process = self._processes.pop(task)
        process.kill()
        process.join(PATIENCE)
        process.close()

    def freeze(self, task):
        freeze(self._processes[task].pid)

    def thaw(self, task):
        os.kill(self._processes[task].pid, signal.SIGCONT)

    def __enter__(self):
        for task in range(len(self._ports)):
            self.start(task)
        return self

    def __exit__(self, *exception):
        for task in list(self._processes):
            self.kill(task)
