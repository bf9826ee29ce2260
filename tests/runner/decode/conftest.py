import pytest

from tests import runs
from tests.runner.decode import support


@pytest.fixture(scope="session")
def expected(tmp_path_factory):
    """The scores of the digits model's checkpoints, from an undisturbed run."""
    output_dir = tmp_path_factory.mktemp("undisturbed")
    support.once(runs.trained(support.DIGITS), output_dir=output_dir)
    scores = support.qualities(output_dir)
    assert list(scores) == support.STEPS
    return scores


@pytest.fixture
def run(tmp_path):
    """A finished run of the digits model, for the test to change."""
    return runs.new_run(support.DIGITS, tmp_path / "run")


@pytest.fixture
def empty_run(tmp_path):
    """The same run before its first checkpoint."""
    return runs.new_run(support.DIGITS, tmp_path / "run", slice(0))


@pytest.fixture
def trap(tmp_path, monkeypatch):
    """The file that tells `case_decode.Trapped` where and how to misbehave."""
    path = tmp_path / "trap"
    monkeypatch.setenv("CASE_TRAP", str(path))
    yield path
    path.unlink(missing_ok=True)
