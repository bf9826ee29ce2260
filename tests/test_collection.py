"""pytest-xdist runs nothing if its workers, which each collect the tests, name them differently."""

import os
import subprocess
import sys

from tests.processes import PATIENCE


def test_a_later_process_gives_the_tests_the_same_names(request):
    # The workers start together, so they disagree about a name with the time in it only by chance.
    files = {str(item.path) for item in request.session.items}
    collected = subprocess.run(
        [sys.executable, "-m", "pytest", "--collect-only", "--quiet", "-m", "", *sorted(files)],
        cwd=request.config.rootpath,
        env={**os.environ, "PYTHONHASHSEED": "random"},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert collected.returncode == 0, collected.stdout
    names = {item.nodeid for item in request.session.items}
    assert names - set(collected.stdout.split("\n")) == set()
