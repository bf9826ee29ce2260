"""Prompts for the counting model, and ways to run the command on them."""

import subprocess

from tests import runs
from tests.processes import Daemon, decoder, metric, wait_for

MODEL = "case_gshard.Counting"
# The plain session starts soonest; that the engines agree is tested beside them.
QUICK = ("--engine=session", "--noadd_bos")
PROMPTS = [list(range(2 + n % 23, 2 + n % 23 + 1 + n % 7)) for n in range(161)]


def text(ids):
    return " ".join(map(str, ids))


LINES = [f"{text(prompt)}\n" for prompt in PROMPTS]


def generate(*flags, **options):
    return decoder("generate", f"--ckpt_dir={runs.trained(MODEL)}", *flags, **options)


def piped(*flags):
    return Daemon("generate", "--input=-", "--metrics_port=0", *flags, stdin=subprocess.PIPE)


def feed(job, lines, total):
    job.popen.stdin.write("".join(lines))
    job.popen.stdin.flush()

    def done():
        assert job.popen.poll() is None
        return metric(job.url, "decoder_rows_total") == total

    wait_for(done, f"{total} rows")
