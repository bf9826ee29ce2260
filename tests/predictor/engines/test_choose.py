import importlib.machinery
import importlib.util
import os
import sys

import pytest

from heartbeat.errors import BadInputError
from predictor.engines.choose import Machine, availability, choose
from predictor.engines.connect import connect
from predictor.engines.pjrt import devices
from predictor.engines.settings import EngineSettings, SessionSettings
from runner.cli import console, main
from runner.cli.engine_options import engine_settings

CPU = Machine(None, "cpu", has_gpu=False)
NO_JAX = Machine("jax is not installed", "cpu", has_gpu=False)
GPU = Machine(None, "cuda", has_gpu=True)
NO_PLUGIN = Machine(None, "cpu", has_gpu=True, cuda_problem="JAX has no CUDA plugin")
LANGUAGE = {"partitions": 0}
WORKER = "grpc://localhost:1"


@pytest.mark.parametrize(
    "settings, master, host, program, label",
    [
        ({}, "", CPU, {}, "pjrt on cpu"),
        ({}, "", Machine(None, "tpu", False), {"partitions": 4}, "pjrt on tpu"),
        ({}, "", Machine(None, "cuda", True), {}, "pjrt on cuda"),
        ({}, "", Machine(None, "cpu", True), {}, "session with XLA"),
        ({}, "", NO_JAX, {}, "session with XLA"),
        ({}, "", CPU, {"partitions": 4}, "session with XLA"),
        ({}, "", CPU, {"compiles": False}, "session"),
        ({}, WORKER, CPU, {}, "session with XLA"),
        ({}, "", CPU, {"exact": True}, "session"),
        ({"tpu": "local"}, "", CPU, {"exact": True}, "pjrt on tpu"),
        ({"tpu": "local"}, "", CPU, {}, "pjrt on tpu"),
        ({"tpu": WORKER}, "", CPU, {"compiles": False}, "tpu"),
        ({"xla": True}, "", CPU, {"compiles": False}, "session with XLA"),
        ({"name": "pjrt"}, "", CPU, {"compiles": False}, "pjrt on cpu"),
        ({"device": "tpu"}, "", CPU, {"exact": True}, "pjrt on tpu"),
        ({"device": "cpu"}, "", Machine(None, "tpu", False), {}, "pjrt on cpu"),
        ({"device": "cpu"}, "", GPU, {}, "pjrt on cpu"),
        ({"device": "gpu"}, "", GPU, {}, "pjrt on cuda"),
        ({"device": "gpu"}, "", NO_PLUGIN, {}, "session with XLA"),
        ({"device": "cpu", "name": "pjrt"}, "", NO_PLUGIN, LANGUAGE, "pjrt on cpu"),
    ],
)
def test_the_choice(settings, master, host, program, label):
    assert (
        choose(EngineSettings(**settings), SessionSettings(master), host, **program).label == label
    )


@pytest.mark.parametrize(
    "device, master, host, message",
    [
        ("gpu", "", CPU, "no NVIDIA driver"),
        ("gpu", "", NO_PLUGIN, "no CUDA plugin"),
        ("auto", "", NO_PLUGIN, "has an NVIDIA GPU, but JAX has no CUDA plugin; or pass --device"),
        ("cpu", WORKER, CPU, "--device is for this machine"),
    ],
)
def test_a_language_model_never_takes_another_device_quietly(device, master, host, message):
    with pytest.raises(BadInputError, match=message):
        choose(EngineSettings("pjrt", device=device), SessionSettings(master), host, **LANGUAGE)


@pytest.mark.parametrize("name, value", [("JAX_PLATFORMS", "cpu"), ("CUDA_VISIBLE_DEVICES", "")])
def test_the_environment_can_ask_for_the_cpu_beside_an_idle_gpu(name, value, monkeypatch):
    def platform():
        return choose(EngineSettings("pjrt"), SessionSettings(), **LANGUAGE).platform

    exists, versions = os.path.exists, {"jax": devices.JAX_VERSION}
    monkeypatch.setattr(os.path, "exists", lambda path: path == "/dev/nvidiactl" or exists(path))
    monkeypatch.setattr(devices, "tpu_chips", lambda: 0)
    monkeypatch.setattr(devices, "package_version", lambda name: versions.get(name, "absent"))
    monkeypatch.setattr(os, "environ", {})
    with pytest.raises(BadInputError, match=r"pip install 'jax\[cuda12\]"):
        platform()
    os.environ[name] = value
    assert platform() == "cpu"


@pytest.mark.parametrize("job", ["decode", "serve", "generate", "predict"])
def test_device_cpu_hides_accelerators_from_every_job_and_its_children(job, monkeypatch):
    def run(flags, rest):
        return engine_settings(flags).device, dict(os.environ)

    monkeypatch.setattr(importlib.import_module(f"runner.cli.{job}"), "run", run)
    monkeypatch.setattr(console, "set_up", lambda verbose: None)
    monkeypatch.setattr(os, "environ", {})
    hidden = {"CUDA_VISIBLE_DEVICES": "-1", "JAX_PLATFORMS": "cpu"}
    assert main.run([job]) == ("auto", {})
    assert main.run([job, "--device=cpu"]) == ("cpu", hidden)


def test_a_session_refuses_a_gpu_that_tensorflow_does_not_see(monkeypatch):
    monkeypatch.setattr("tensorflow.config.list_physical_devices", lambda kind: [])
    with pytest.raises(BadInputError, match="TensorFlow sees none"):
        connect(choose(EngineSettings("session", device="gpu"), SessionSettings(), GPU))


def test_an_engine_that_was_named_never_falls_back():
    with pytest.raises(BadInputError, match="pjrt engine cannot run: jax is not installed"):
        choose(EngineSettings("pjrt"), SessionSettings(), NO_JAX)


@pytest.mark.parametrize(
    "settings",
    [
        {"name": "gpu"},
        {"name": "tpu"},
        {"name": "pjrt", "xla": True},
        {"name": "pjrt", "tpu": WORKER},
        {"name": "session", "tpu": "local"},
        {"device": "cuda"},
        {"device": "cpu", "tpu": "local"},
        {"device": "tpu", "name": "session"},
    ],
)
def test_settings_that_contradict_each_other_are_refused(settings):
    with pytest.raises(BadInputError):
        EngineSettings(**settings)


def test_an_engine_that_cannot_run_here_comes_with_its_fix(monkeypatch):
    def fixes(libtpu):
        monkeypatch.setitem(sys.modules, "libtpu", libtpu)
        return {entry.engine: entry.detail for entry in availability() if not entry.usable}

    # It is only looked for, never loaded, so an empty module stands for it.
    present = fixes(importlib.util.module_from_spec(importlib.machinery.ModuleSpec("libtpu", None)))
    assert list(present) == ["tpu"]
    assert "--tpu" in present["tpu"]
    absent = fixes(None)
    assert list(absent) == ["tpu", "preflight"]
    assert "pip install 'jax[tpu]==0.10.2'" in absent["preflight"]
