"""A trainer's checkpoints and a seeded schedule of faults, against a real decoder and worker."""

import collections
import contextlib
import json
import pickle
import random
import re
import resource
import shutil
import signal
import sys
import threading
import time

import psutil
import tensorflow as tf

from heartbeat.threads import in_daemon_thread
from predictor.checkpoints.layouts.bundle import fingerprint
from predictor.checkpoints.scores import ScoreBook, parse_score_text
from tests import runs
from tests.processes import Daemon, Process, Worker, decoder, free_port, get, wait_for
from tests.runner.decode import support
from tests.runner.decode.support import data_file

# How often each is drawn. Those that start a process take seconds, and so come less often.
FAULTS = {
    "kill_decoder": 2,
    "second_decoder": 1,
    "restart_worker": 2,
    "freeze_worker": 3,
    "full_disk": 6,
    "fail_reads": 10,
    "fail_listings": 20,
    "fail_stats": 20,
    "truncate": 20,
    "flip_a_bit": 20,
    "withhold_data": 20,
    "overwrite": 20,
    "delete": 20,
    "restart_trainer": 12,
}
_AHEAD_AT_MOST = 8
# A kill resets what the process holds, so none comes in the part over which that must be level.
_PART_WITH_KILLS = 0.4


def schedule(seed, checkpoints, faults):
    """The fault that comes with each step that has one. Every kind comes at least once."""
    draw = random.Random(seed)
    kinds = [*FAULTS, *draw.choices(list(FAULTS), list(FAULTS.values()), k=faults - len(FAULTS))]
    early = range(5, int(checkpoints * _PART_WITH_KILLS))
    plan = dict.fromkeys(draw.sample(early, kinds.count("kill_decoder")), "kill_decoder")
    others = [kind for kind in kinds if kind != "kill_decoder"]
    free = [step for step in range(5, checkpoints) if step not in plan]
    return plan | dict(zip(draw.sample(free, len(others)), others, strict=True))


class FlakyDaemon(Daemon):
    def __init__(self, switch, *arguments):
        command = [sys.executable, "-m", "tests.runner.decode.flaky_disk", switch, *arguments]
        Process.__init__(self, command)


class Soak:
    """Step N has weights that no other has, and an overwritten one has weights of its own too."""

    def __init__(self, directory, seed):
        self.log_dir = runs.new_run(support.DIGITS, directory / "run", slice(0))
        self.undisturbed = runs.new_run(support.DIGITS, directory / "undisturbed", slice(0))
        self.replaced = runs.new_run(support.DIGITS, directory / "replaced", slice(0))
        self.rewritten = set()
        self.printed = []
        self.usage = []
        self.files_read = 0
        self._train = self.log_dir / "train"
        self._book = ScoreBook(str(self.log_dir))
        self._draw = random.Random(seed)
        self._switch = directory / "switch"
        self._ports = [free_port()]
        self._stack = contextlib.ExitStack()

    def run(self, checkpoints, plan):
        ended = threading.Event()
        reading = in_daemon_thread("reader", lambda: self._read_until(ended))
        with self._stack:
            self._stack.callback(ended.set)
            self._start_worker()
            self._start_decoder()
            for step in range(1, checkpoints + 1):
                source = support.write_checkpoint(
                    self.undisturbed / "train", step, 91, _scale(step)
                )
                getattr(self, plan.get(step, "save"))(source, step)
                self._wait_for_score(step - _AHEAD_AT_MOST)
                if step > checkpoints * _PART_WITH_KILLS and step % max(checkpoints // 50, 1) == 0:
                    self._note_usage(step)
            self._wait_for_score(checkpoints)
            assert self._decoder.stop() == 0
            self._note_lines()
        reading.result(60)

    def save(self, source, step=None):
        return runs.copy_checkpoint(source, self._train)

    def kill_decoder(self, source, step):
        self.save(source)
        time.sleep(self._draw.uniform(0, 0.3))
        self._decoder.kill()
        self._note_lines()
        self._start_decoder()

    def second_decoder(self, source, step):
        self.save(source)
        second = decoder(f"--ckpt_dir={self.log_dir}")
        assert (second.returncode, "another decoder" in second.stderr) == (2, True)

    def restart_worker(self, source, step):
        self.save(source)
        time.sleep(self._draw.uniform(0, 0.3))
        self._worker.kill()
        self._wait_until_unready()
        self._start_worker()

    def freeze_worker(self, source, step):
        self.save(source)
        time.sleep(self._draw.uniform(0, 0.3))
        self._worker.send(signal.SIGSTOP)
        self._wait_until_unready()
        self._worker.send(signal.SIGCONT)

    def full_disk(self, source, step):
        self._wait_for_score(step - 1)
        pid, unlimited = self._decoder.popen.pid, resource.RLIM_INFINITY
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (self._draw.randrange(30_000), unlimited))
        self.save(source)
        self._wait_for_rejection(step)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))

    def fail_reads(self, source, step):
        self._fail("reads", source)

    def fail_listings(self, source, step):
        self._fail("listings", source)

    def fail_stats(self, source, step):
        self._fail("stats", source)

    def _fail(self, kind, source):
        count = self._switch.with_suffix(".count")
        count.write_bytes(b"")
        self._switch.write_text(kind)
        self.save(source)
        wait_for(lambda: count.stat().st_size, f"failed {kind}")
        time.sleep(self._draw.uniform(0, 0.15))
        self._switch.unlink()

    def truncate(self, source, step):
        self._damage(source, step, lambda data: data[: self._draw.randrange(len(data) // 2)])

    def flip_a_bit(self, source, step):
        # In a weight that the model reads, and not in the optimizer's state.
        reader = tf.train.load_checkpoint(str(source))
        names = sorted(n for n in reader.get_variable_to_shape_map() if n.endswith("/w/var"))
        weight = reader.get_tensor(self._draw.choice(names)).tobytes()
        at = data_file(source).read_bytes().index(weight) + self._draw.randrange(len(weight))
        self._damage(source, step, lambda d: d[:at] + bytes([d[at] ^ 1]) + d[at + 1 :])

    def withhold_data(self, source, step):
        self._damage(source, step, None)

    def overwrite(self, source, step):
        self.rewritten.add(step)
        self.save(support.write_checkpoint(self.replaced / "train", step, 31, _scale(step)))
        time.sleep(self._draw.uniform(0, 0.3))
        self.save(source)

    def delete(self, source, step):
        saved = self.save(source)
        time.sleep(self._draw.uniform(0, 0.15))
        support.delete(saved)
        time.sleep(self._draw.uniform(0, 0.15))
        self.save(source)

    def restart_trainer(self, source, step):
        for earlier in sorted({step - 2, step - 1} - self.rewritten):
            self.rewritten.add(earlier)
            support.write_checkpoint(self.replaced / "train", earlier, 91, _scale(earlier))
            self.save(support.write_checkpoint(source.parent, earlier, 61, _scale(earlier)))
        self.save(source)

    def _damage(self, source, step, change):
        data = data_file(source)
        if change:
            (self._train / data.name).write_bytes(change(data.read_bytes()))
        shutil.copy(source.with_suffix(".index"), self._train)
        self._wait_for_rejection(step)
        assert step not in self._scores()
        self.save(source)

    def _start_worker(self):
        self._worker = self._stack.enter_context(Worker(self._ports))

    def _start_decoder(self):
        self._decoder = self._stack.enter_context(
            FlakyDaemon(
                self._switch,
                *(f"--ckpt_dir={self.log_dir}", f"--tf_master={self._worker.target}"),
                *("--heartbeat_interval=0.2", "--heartbeat_timeout=2", "--metrics_port=0"),
                *("--keep_best=2", "--best_metric=max_logit"),
                f"--model_params_override={support.UNFINISHED}",
            )
        )
        self._decoder.expect("decoding case_image")

    def _scores(self):
        assert self._decoder.popen.poll() is None, "the decoder ended"
        return self._book.scan().get("dev", {})

    def _wait_for_score(self, last):
        """Until every step up to `last` is scored with the weights that it now has."""
        steps = range(max(last - 2 * _AHEAD_AT_MOST, 1), last + 1)
        wanted = {step: fingerprint(f"{self._train}/ckpt-{step:08d}") for step in steps}

        def are_scored():
            scored = {step: score.fingerprint for step, score in self._scores().items()}
            return wanted.items() <= scored.items()

        wait_for(are_scored, f"the scores up to step {last}")

    def _wait_for_rejection(self, step):
        self._decoder.expect(f"dev step {step} is not scored")

    def _wait_until_unready(self):
        wait_for(lambda: get(f"{self._decoder.url}/readyz")[0] == 503, "readiness to drop")

    def _note_lines(self):
        lines = re.findall(r"^dev  step (\d+) .* max_logit (\S+)", self._decoder.output, re.M)
        self.printed += [(int(step), value) for step, value in lines]

    def _note_usage(self, step):
        self._wait_for_score(step)
        process = psutil.Process(self._decoder.popen.pid)
        self.usage.append(
            Usage(process.memory_info().rss / 1e6, process.num_threads(), process.num_fds())
        )

    def _read_until(self, ended):
        """Reads the newest files as they come. Half of one would raise."""
        parsers = {
            "score-*": lambda content: parse_score_text(content.decode())["total_samples"],
            "record-*": json.loads,
            "decoder_out_*": pickle.loads,
            "outputs-*": lambda content: json.loads(content.splitlines()[296]),
        }
        while not ended.wait(0.05):
            for pattern, parse in parsers.items():
                for path in sorted((self.log_dir / "decoder_dev").glob(pattern))[-1:]:
                    with contextlib.suppress(FileNotFoundError):
                        parse(path.read_bytes())
                        self.files_read += 1


Usage = collections.namedtuple("Usage", "megabytes threads descriptors")


def _scale(step):
    return 1 + step / 500
