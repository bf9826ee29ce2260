"""What docs/architecture.md says of the source."""

import os
import re
import subprocess
import sys

import pytest

from tests.processes import PATIENCE
from tests.runs import ROOT

SOURCES = {
    str(path.relative_to(ROOT)): path.read_text()
    for package in ("heartbeat", "predictor", "runner")
    for path in (ROOT / package).rglob("*.py")
}


@pytest.mark.parametrize(
    "pattern, expected",
    [
        (
            r"tensorflow\.python|\b(?<!\._)(session|op|Session|tf1?)\._[a-zA-Z]",
            {"predictor/tf_private.py", "predictor/engines/tpu/tf_private.py"},
        ),
        (r"jax\._src|import jaxlib|from jaxlib", {"predictor/engines/pjrt/jax_private.py"}),
        (r"cygrpc", {"runner/serve/transport/grpc/grpc_private.py"}),
        (r"model_registry\._", {"predictor/models/graphs/registered.py"}),
        (r"metric\._[a-z]", {"runner/measures.py"}),
        (r"import fsspec|from (fsspec|gcsfs|s3fs)", {"predictor/buckets.py"}),
        (
            "TPU_SKIP_MDS_QUERY",
            {"predictor/engines/pjrt/described.py", "predictor/distributed/settings.py"},
        ),
        (r"\bflock\(", {"predictor/files.py"}),
        (r"\bHeartbeat\(", {"runner/supervisor.py"}),
        (r"\bsounds_like_a_cost\(", {"predictor/checkpoints/rank.py"}),
    ],
)
def test_it_is_done_in_one_place(pattern, expected):
    assert {path for path, text in SOURCES.items() if re.search(pattern, text)} == expected


def test_only_the_command_and_lingvos_runner_define_flags():
    defining = {path for path, text in SOURCES.items() if "DEFINE_" in text}
    outside = {path for path in defining if not path.startswith("runner/cli/")}
    assert outside == {"predictor/predictor_runner_base.py"}


def test_the_lint_refuses_an_import_cycle_even_inside_a_function(tmp_path):
    (tmp_path / "some").mkdir()
    sources = {"__init__": "", "a": "import some.b", "b": "def f():\n    import some.a"}
    for name, source in sources.items():
        (tmp_path / "some" / f"{name}.py").write_text(source)
    command = sys.executable, ROOT / "tools" / "import_cycles.py", "some"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 1 and "some.a imports some.b" in done.stderr


def test_no_job_asks_which_layout_a_run_has():
    """`average` is the exception, because it writes each format."""
    asking = re.compile(r"isinstance\([\w.]*layout\b|\blayout (is|in) (not )?\(?[A-Z]{2}")
    jobs = [path for path in SOURCES if path.startswith("runner/") and "/average/" not in path]
    assert [path for path in jobs if asking.search(SOURCES[path])] == []
