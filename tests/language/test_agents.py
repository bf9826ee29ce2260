"""LangChain, LiteLLM and the OpenAI Agents SDK, with nothing changed but the base URL."""

import json
import pathlib
import subprocess

import pytest

from predictor.models.hugging_face import hub
from tests import runs
from tests.language.support import PYTHON
from tests.processes import PATIENCE
from tests.runner.serve.servers import serving

pytestmark = [pytest.mark.agents, pytest.mark.timeout(1800)]

CLIENTS = runs.ROOT / ".cache" / "env-agents" / "bin" / "python"
NO_TELEMETRY = {
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


def fine_tuned():
    def train(path):
        base = hub.fetch("HuggingFaceTB/SmolLM2-135M-Instruct")
        command = PYTHON, runs.MODELS / "case_agents.py", "agent", base, path
        subprocess.run(command, check=True, timeout=1500)

    return runs.cached("agent", "case_agents", train)


@pytest.fixture(scope="module")
def server():
    with serving(f"--ckpt_dir={fine_tuned()}", "--batch_size=4", "--cache_mib=128") as server:
        yield server


@pytest.mark.parametrize("library", ["langchain", "litellm", "openai_agents"])
def test_an_agent_calls_a_tool_and_gives_a_structured_answer(server, library):
    environment = NO_TELEMETRY | {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "none"}
    command = CLIENTS, pathlib.Path(__file__).with_name("outside_agents.py"), library
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=PATIENCE, env=environment
    )
    assert done.returncode == 0, done.stderr[-4000:]
    found = json.loads(done.stdout.splitlines()[-1])
    assert found["cities"] == ["Oslo", "Oslo"] and "17" in found["words"]
    assert found["report"] == {"city": "Oslo", "celsius": 17}
