import subprocess

import pytest

from tests.runner.serve.exports import export
from tests.runner.serve.servers import new_run, serving


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The small model at step 2, with tight limits."""
    run = new_run(tmp_path_factory.mktemp("run"), 1, 2)
    limits = "--max_request_bytes=200000", "--max_tensor_elements=10000"
    with serving(f"--ckpt_dir={run}", *limits) as client:
        yield client


@pytest.fixture(scope="session")
def rich_base(tmp_path_factory):
    """A base path whose version 3 has a signature for each API and each type."""
    return export(tmp_path_factory.mktemp("rich") / "base", 3, rich=True).parent


@pytest.fixture(scope="session")
def keys(tmp_path_factory):
    """A self-signed certificate for loopback, which is its own authority, and its key."""
    directory = tmp_path_factory.mktemp("keys")
    cert, key = directory / "cert.pem", directory / "key.pem"
    options = (
        "-x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1"
    )
    command = ["openssl", "req", *options.split(), "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return cert, key
