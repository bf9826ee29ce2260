import pytest

from tests.runner.predict import support


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Shared, so never write into it. Its weight is 2."""
    return support.make_run(tmp_path_factory.mktemp("predict") / "run")


@pytest.fixture(scope="session")
def mixed(run, tmp_path_factory):
    """A file of several chunks with bad rows among them, and its undisturbed results."""
    directory = tmp_path_factory.mktemp("mixed")
    path = support.write_rows(directory / "rows.jsonl", support.mixed_rows(5000))
    return path, support.predict(run, path, directory / "out").contents
