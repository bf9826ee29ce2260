"""Every metric, label, phase, alert and flag that the manual or configs/ names exists."""

import importlib
import json
import re

import pytest
from absl.flags import FlagValues
from prometheus_client import CollectorRegistry
from prometheus_client.metrics import MetricWrapperBase

from heartbeat.metrics import Metrics
from tests.configs.test_files import CONFIGS, alerts
from tests.runs import ROOT

OPERATING = ROOT / "docs" / "operating.md"
RULES = CONFIGS / "prometheus" / "rules.yml"
DEPLOYMENT_FILES = sorted(path for path in CONFIGS.rglob("*") if path.is_file())
# Result files, directories and some of Lingvo's and transformers' params share the metrics' prefix.
METRIC = re.compile(
    r"(?<![\w/.:-])decoder_"
    r"(?!dev|test|train|out|metrics|max_|beam_|sparse_|start_)[a-z_]*[a-z]\b(?!/)"
)
FLAGS_OF_OTHER_TOOLS = {
    "compile-bytecode",
    "config.file",
    "from-literal",
    "now",
    "paired-ar",
    "paired-bs",
    "wheel",
}


def metrics():
    """Each metric's name as it is exported, with its labels."""
    registry = CollectorRegistry()
    metrics = Metrics.of(registry)
    labels = {
        metric.describe()[0].name: set(metric._labelnames)
        for metric in vars(metrics).values()
        if isinstance(metric, MetricWrapperBase)
    }
    return {
        family.name + ("_total" if family.type == "counter" else ""): (
            labels[family.name] if family.name in labels else set(family.samples[0].labels)
        )
        for family in registry.collect()
    }


def family_of(name):
    return re.sub("_(bucket|count|sum)$", "", name)


def row_of(name):
    (row,) = re.findall(rf"^\| `{name}` \|(.*?)\|(.*)\|$", OPERATING.read_text(), re.MULTILINE)
    return [set(re.findall(r"`(\w+)`", cell)) for cell in row]


def test_the_manual_lists_each_metric_with_its_labels_and_each_alert():
    listed = re.findall(r"^\| `(decoder_\w+)", OPERATING.read_text(), re.MULTILINE)
    assert {name: row_of(name)[0] for name in listed} == metrics()
    assert set(re.findall(r"`(Decoder[A-Z]\w+)`", OPERATING.read_text())) == alerts()


def test_the_phases_in_the_manual_are_timed():
    source = "".join(path.read_text() for path in (ROOT / "runner").rglob("*.py"))
    timed = set(re.findall(r'\.phase\(\s*"(\w+)"', source))
    assert {"compile", "restore"} <= row_of("decoder_phase_duration_seconds")[1] <= timed


@pytest.mark.parametrize(
    "path",
    [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *DEPLOYMENT_FILES],
    ids=lambda path: path.name,
)
def test_the_metrics_named_exist(path):
    assert set(map(family_of, METRIC.findall(path.read_text()))) <= metrics().keys()


def test_queries_select_by_labels_and_recordings_that_exist():
    dashboard = json.loads((CONFIGS / "grafana" / "dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    text, known = "\n".join([*queries, RULES.read_text()]), metrics()
    selectors = re.findall(r"(?<!:)\b(decoder_\w+)\{(.*?)\}", text, re.DOTALL)
    assert len(selectors) > 20
    for name, matchers in selectors:
        used = set(re.findall(r'(\w+)[=!~]+"', matchers))
        assert used <= known[family_of(name)] | {"job", "instance"}, name
    assert set(re.findall(r"\w+:decoder_[\w:]+", text)) == set(re.findall(r"record: (\S+)", text))


@pytest.fixture(scope="module")
def flags():
    names = {"flagfile"}
    for command in ("decode", "serve", "report", "average"):
        defined = FlagValues()
        importlib.import_module(f"runner.cli.{command}").define_flags(defined)
        names.update(defined)
    return names


@pytest.mark.parametrize(
    "path",
    [
        OPERATING,
        ROOT / "docs" / "report.md",
        ROOT / "docs" / "install.md",
        *sorted(ROOT.glob("docs/serve/[cmnr]*.md")),
        *DEPLOYMENT_FILES,
    ],
    ids=lambda path: path.name,
)
def test_the_flags_named_exist(path, flags):
    named = re.findall(r"(?<![\w-])--(?:\[no\])?([a-z][\w.-]*\w)", path.read_text())
    assert set(named) - FLAGS_OF_OTHER_TOOLS <= flags
