"""The dashboard keeps up with the server's routes."""

import re
import runpy

from runner.serve.api.openai.table import ROUTES
from tests.runs import ROOT


def test_the_dashboard_has_every_route_of_openais_that_asks_a_model():
    shown = runpy.run_path(str(ROOT / "tools" / "dashboard.py"))["ROUTES"]
    assert all(re.fullmatch(shown, each.name) for each in ROUTES.values() if each.method == "POST")
