"""The deployment files agree with the product, and with the tools that read them."""

import configparser
import importlib
import runpy
import subprocess

import pytest
import yaml
from absl.flags import FlagValues

from heartbeat.origins import is_loopback
from runner.cli import options, process
from runner.preflight import topology
from tests.runs import ROOT

CONFIGS = ROOT / "configs"


def promtool(*arguments):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr


def parsed(name, *arguments):
    """The flags of a command, once they have become its settings."""
    command, flags = importlib.import_module(f"runner.cli.{name}"), FlagValues()
    command.define_flags(flags)
    assert flags(["decoder", *arguments]) == ["decoder"]
    if flags.token_file:
        flags.token_file = ""
    getattr(command, f"{name}_settings")(flags)
    return flags


def read_yaml(name):
    return list(yaml.safe_load_all((CONFIGS / name).read_text()))


def alerts():
    (group,) = read_yaml("prometheus/rules.yml")[0]["groups"]
    return {rule["alert"] for rule in group["rules"] if "alert" in rule}


def test_promtool_accepts_the_config_and_its_rules():
    promtool("check", "config", CONFIGS / "prometheus/prometheus.yml")


def test_each_alert_fires_when_it_should_and_only_then():
    promtool("test", "rules", CONFIGS / "prometheus/rules_test.yml")
    tests = read_yaml("prometheus/rules_test.yml")[0]["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"]]
    assert {case["alertname"] for case in cases if case["exp_alerts"]} == alerts()


def test_the_dashboard_is_what_its_generator_writes():
    generator = runpy.run_path(str(ROOT / "tools" / "dashboard.py"))
    assert generator["PATH"].read_text() == generator["dashboard_json"](), "run tools/dashboard.py"


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("flags/*.flags")), ids=lambda path: path.name)
def test_a_flagfile_is_accepted_and_its_port_is_scraped(path):
    flags = parsed(path.stem.partition("-")[0], f"--flagfile={path}")
    (job,) = read_yaml("prometheus/prometheus.yml")[0]["scrape_configs"]
    if flags.metrics_port:
        assert f"{flags.host}:{flags.metrics_port}" in job["static_configs"][0]["targets"]


def test_systemd_restarts_a_lost_device_and_lets_requests_drain():
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(CONFIGS / "systemd/decoder@.service")
    service = unit["Service"]
    _, *arguments = service["ExecStart"].replace("/etc/decoder", str(CONFIGS / "flags")).split()
    for name in ("decode", "serve"):
        flags = parsed(*(argument.replace("%i", name) for argument in arguments))
    assert float(service["TimeoutStopSec"]) > flags.drain_timeout
    assert service["Restart"] == "on-failure"
    assert str(process.DEVICE_LOST) not in service["RestartPreventExitStatus"].split()


def test_kubernetes_probes_the_right_port_and_waits_for_recovery():
    deployment, service = read_yaml("kubernetes/serve-tpu.yaml")
    pod = deployment["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    flags = parsed(*container["args"])
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert ports == {"rest": flags.rest_api_port, "grpc": flags.port, "metrics": flags.metrics_port}
    assert {port["targetPort"] for port in service["spec"]["ports"]} <= ports.keys()
    assert service["spec"]["selector"] == pod["metadata"]["labels"]
    assert not is_loopback(flags.host)
    assert options.TOKEN_VARIABLE in {variable["name"] for variable in container["env"]}

    liveness = container["livenessProbe"]
    assert liveness["httpGet"] == {"path": "/healthz", "port": "metrics"}
    assert container["readinessProbe"]["httpGet"] == {"path": "/readyz", "port": "metrics"}
    assert liveness["periodSeconds"] * liveness["failureThreshold"] > flags.recovery_timeout
    assert pod["spec"]["terminationGracePeriodSeconds"] > flags.drain_timeout


def test_kubernetes_starts_every_host_of_a_slice_again_and_sends_requests_to_host_0():
    job, names, service, policy = read_yaml("kubernetes/serve-slice.yaml")
    spec, pod = job["spec"], job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    flags = parsed(*container["args"])
    wanted = topology.parse("v5e:" + pod["nodeSelector"]["cloud.google.com/gke-tpu-topology"])
    assert spec["completions"] == spec["parallelism"] == wanted.hosts > 1
    assert container["resources"]["limits"]["google.com/tpu"] * wanted.hosts == wanted.chips
    rules = {r["action"]: r["onExitCodes"]["values"] for r in spec["podFailurePolicy"]["rules"]}
    assert rules["Ignore"] == [process.DEVICE_LOST]
    assert (
        names["metadata"]["name"] == pod["subdomain"] and names["spec"]["publishNotReadyAddresses"]
    )
    assert service["spec"]["selector"]["batch.kubernetes.io/job-completion-index"] == "0"
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert ports == {"rest": flags.rest_api_port, "grpc": flags.port, "metrics": flags.metrics_port}
    assert {each["port"] for each in policy["spec"]["ingress"][1]["ports"]} == ports.keys()
    assert pod["terminationGracePeriodSeconds"] > flags.drain_timeout
