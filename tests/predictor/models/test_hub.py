"""--hub_model, against a hub on loopback whose main branch moves with every request."""

import hashlib
import http.server
import itertools
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.language.support import folder
from tests.processes import PATIENCE


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = self.path.partition("?")[0], self.server.files
        revision, _, name = path.partition("/resolve/")[2].partition("/")
        commit = revision if len(revision) == 40 else f"{next(self.server.commits):040x}"
        if name:
            body = files.get(name)
        elif "/tree/" in path:
            entries = [{"path": n, "size": len(c), "oid": digest(c)} for n, c in files.items()]
            body = json.dumps([entry | {"type": "file"} for entry in entries]).encode()
        else:
            siblings = [{"rfilename": each} for each in files]
            body = json.dumps({"id": "a/model", "sha": commit, "siblings": siblings}).encode()
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", str(len(body := body or b"")))
        self.send_header("ETag", digest(body))
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits = itertools.count(1)
        server.files = {
            "config.json": (folder("qwen2") / "config.json").read_bytes(),
            "tokenizer.json": b"{}",
            "model.safetensors": b"weights",
            "pytorch_model.bin": b"a pickle",
            "modeling.py": b"code",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def fetch(hub, home, **variables):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | variables
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(home)}
    command = (
        sys.executable,
        "-c",
        "from predictor.models.hugging_face import hub; print(hub.fetch('a/model'))",
    )
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=PATIENCE
    )


def test_it_takes_one_commit_without_code_or_pickles_and_finds_it_again_offline(hub, tmp_path):
    done = fetch(hub, tmp_path)
    assert done.returncode == 0, done.stderr
    found = Path(done.stdout.strip())
    assert sorted(os.listdir(found)) == ["config.json", "model.safetensors", "tokenizer.json"]
    assert list(found.parent.iterdir()) == [found]
    assert fetch(hub, tmp_path, HF_HUB_OFFLINE="1").stdout == done.stdout


def test_no_weights_are_fetched_for_a_model_that_is_refused(hub, tmp_path):
    hub.files["config.json"] = b'{"model_type": "mamba"}'
    assert "mamba" in fetch(hub, tmp_path).stderr.splitlines()[-1]
    assert [path.name for path in tmp_path.glob("hub/*/snapshots/*/*")] == ["config.json"]
