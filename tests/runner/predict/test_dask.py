"""Both jobs on a real Dask cluster: a scheduler and two worker processes on loopback."""

import contextlib
import os
import sys

import pytest

from tests import runs
from tests.processes import Process, decoder
from tests.runner.decode import support as decoding
from tests.runner.predict import support
from tests.runner.predict.test_beam_decode import contents

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

PACKAGES = runs.ROOT / ".cache" / "dask"
_LOOPBACK = "--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"
# Dask finds its own address by way of a public one, unless it is told.
_KEEP_TO_LOOPBACK = """
import sys

def refuse(event, arguments):
    if event in ("socket.connect", "socket.bind") and isinstance(address := arguments[1], tuple):
        assert address[0] in ("127.0.0.1", "::1", "localhost"), address

sys.addaudithook(refuse)
"""


@pytest.fixture(scope="module")
def on_dask(tmp_path_factory):
    """Runs the command with the options that name the cluster."""
    assert PACKAGES.is_dir(), "run `make test-dask`, which installs Dask"
    home = tmp_path_factory.mktemp("dask")
    (home / "sitecustomize.py").write_text(_KEEP_TO_LOOPBACK)
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(PACKAGES), str(home)])
    environment = {**os.environ, "PYTHONPATH": path, "DASK_TEMPORARY_DIRECTORY": str(home)}
    with contextlib.ExitStack() as stack:

        def start(role, *arguments):
            command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *_LOOPBACK, *arguments]
            return stack.enter_context(Process(command, env=environment, cwd=home))

        address = start("scheduler", "--port=0").expect(r"Scheduler at: +(\S+)")[1]
        options = "--no-nanny", "--nthreads=1", "--memory-limit=0"
        for worker in [start("worker", address, *options) for _ in range(2)]:
            worker.expect("Registered to")
        beam = "--", "--runner=DaskRunner", f"--dask_client_address={address}"
        yield lambda *arguments: decoder(*arguments, *beam, env=environment)


def test_predict_gives_the_same_files(on_dask, run, mixed, tmp_path):
    path, expected = mixed
    done = on_dask("predict", "--ckpt_dir", run, "--input", path, "--output", tmp_path / "out")
    assert "52 of 5,000 rows failed" in done.stderr
    assert support.Files(tmp_path / "out").contents == expected


def test_a_backlog_leaves_the_same_files(on_dask, tmp_path):
    run = runs.trained(decoding.DIGITS)
    flags = "--once", "--dataset=dev,test", "--output_dir", tmp_path / "there"
    done = on_dask("--ckpt_dir", run, *flags)
    assert done.returncode == 0, done.stderr
    assert "decodes to Beam" in done.stderr
    decoding.once(run, datasets=["dev", "test"], output_dir=tmp_path / "here")
    assert contents(tmp_path / "here") == contents(tmp_path / "there")
