"""Scores from two versions of a model's own code are never mixed."""

import importlib
import json
import sys

import pytest

from heartbeat.errors import BadInputError
from predictor.models import ModelSpec
from predictor.models.graphs import exports
from runner.decode.scorers import code_digests
from runner.decode.settings import ExamplesSettings
from tests.runner.decode import support
from tests.runner.decode.support import once

FILES = {
    "mine/__init__.py": "",
    "mine/units.py": "PERCENT = 100\nUNUSED = 5\ndef rounded(x): return round(x, 2)\n",
    "mine/task.py": """
import logging
from mine import units
from .units import PERCENT as SCALE
log = logging.getLogger(__name__)
class Base:
    def errors(self): return 3
class Task(Base):
    def Params(cls): return {"learning_rate": 0.1}
    def score(self): return units.rounded(SCALE * self.errors())  # Per cent.
class Variant(Task):
    depth = 12
""",
}


@pytest.mark.parametrize(
    "old, new, changed",
    [
        ("PERCENT = 100", "PERCENT = 1", ["mine.units"]),
        ("x, 2", "x, 1", ["mine.units"]),
        ("return 3", "return 4", ["mine.task"]),
        ("SCALE *", "SCALE /", ["mine.task"]),
        ("UNUSED = 5", "UNUSED = 6", []),
        ("0.1", "0.002", []),
        ("depth = 12", "depth = 24", []),
        ("import logging", "import logging\nimport json", []),
        ("# Per cent.", "", []),
    ],
)
def test_what_counts_as_a_change(tmp_path, monkeypatch, old, new, changed):
    def digests(root, edit):
        (root / "mine").mkdir(parents=True)
        for name, text in FILES.items():
            (root / name).write_text(edit(text))
        monkeypatch.syspath_prepend(root)
        importlib.import_module("mine.task")
        try:
            return code_digests.of_a_model([("mine.task", "Task")])
        finally:
            for name in ("mine", "mine.task", "mine.units"):
                del sys.modules[name]

    before = digests(tmp_path / "before", str)
    after = digests(tmp_path / "after", lambda text: text.replace(old, new))
    assert [module for module in before if before[module] != after[module]] == changed


def test_a_task_whose_code_has_changed_is_refused(run, tmp_path, monkeypatch):
    once(run)
    assert "code." not in (run / "decoder_dev" / "params.txt").read_text()
    assert once(run).scored == 0

    module = sys.modules["case_image"]
    with open(module.__file__) as file:
        (tmp_path / "case_image.py").write_text(file.read().replace("self", "this"))
    monkeypatch.setattr(module, "__file__", str(tmp_path / "case_image.py"))
    with pytest.raises(BadInputError, match="code in the module case_image has changed"):
        once(run)
    assert once(run, rescore=True).scored == len(support.STEPS)


def test_another_inference_graph_is_refused(run, tmp_path):
    rows = tmp_path / "dev.jsonl"
    rows.write_text(json.dumps({"normalized_image": [[[0.5]] * 8] * 8, "target": 1}))

    def score_with(name, override):
        graph = exports.export(ModelSpec(support.DIGITS, params_override=override))
        (tmp_path / name).write_bytes(graph.SerializeToString())
        asked = ExamplesSettings(
            files=[str(rows)], metrics=["accuracy"], inference_graph=str(tmp_path / name)
        )
        return once(run, examples=asked)

    assert score_with("relu.pb", "").scored == len(support.STEPS)
    with pytest.raises(BadInputError, match=r"scorer\.graph was \w+ and is \w+"):
        score_with("tanh.pb", "task.extract.activation:TANH")
