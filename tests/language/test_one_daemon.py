"""`decoder serve --examples` on a fine-tuning run of transformers' own Trainer."""

import pytest

from tests.language.support import ENDLESS, SMALL, client_of, made
from tests.language.test_following import add, rows
from tests.processes import Daemon, get
from tests.runner.decode.support import qualities
from tests.runner.serve.servers import PORTS, Client


def test_one_engine_scores_the_run_and_answers_from_its_best(tmp_path):
    (run := tmp_path / "run").mkdir()
    path, right = made("fine_tune")
    flags = f"--examples={path}/dev.jsonl", "--follow=best:loss", "--max_tokens=24"
    with Daemon("serve", f"--ckpt_dir={run}", *flags, *SMALL, *PORTS) as daemon:
        server = Client(daemon.expect(r"REST at (\S+)")[1], None)
        client, asked = client_of(server), {"model": "run", "messages": rows()[0]["messages"]}
        add(run, 80)
        server.await_step(80)
        assert not server.metric("time_to_first_token_seconds_count")

        for step in (160, 240):
            add(run, step)
        while "step 240 " not in daemon.output:
            assert client.chat.completions.create(**asked, **ENDLESS).usage.completion_tokens == 400
        best = min(right, key=lambda step: right[step]["loss"])
        server.await_step(int(best))
        daemon.expect("scoring has ended, and serving goes on: training has finished")
        done = client.chat.completions.create(**asked, temperature=0, max_tokens=24)
        assert done.choices[0].message.content == right[best]["answers"][0]
        assert get(f"{server.url}/compare?dataset=dev&before=80&after=best")[0] == 200
        assert daemon.stop() == 0
    assert daemon.output.count("cache: ") == daemon.output.count("engine: ") == 1
    losses = {str(step): each["loss"] for step, each in qualities(run).items()}
    assert losses == pytest.approx({step: each["loss"] for step, each in right.items()}, rel=2e-3)
