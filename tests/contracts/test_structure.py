"""What docs/architecture.md says of the source."""

import re

import pytest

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
        (r"cygrpc", {"runner/serve/wire/grpc_private.py"}),
        (r"model_registry\._", {"predictor/models/registered.py"}),
        (r"metric\._[a-z]", {"runner/measures.py"}),
        (r"import fsspec|from (fsspec|gcsfs|s3fs)", {"predictor/buckets.py"}),
        ("TPU_SKIP_MDS_QUERY", {"predictor/engines/pjrt/described.py"}),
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
