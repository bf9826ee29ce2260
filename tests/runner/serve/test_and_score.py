"""`decoder serve --examples` on a graph. tests/language has it for a language model."""

import json
import shutil
import types

import pytest

from heartbeat.errors import BadInputError
from runner.cli import serve, serve_and_score
from tests.processes import Daemon, decoder, get
from tests.runner.decode.support import qualities
from tests.runner.serve.servers import PORTS, Client, delete, new_run, parse_flags, save


def examples(tmp_path, target=(6, 6)):
    """Step 2 answers them rightly."""
    path = tmp_path / "dev.jsonl"
    path.write_text(f"{json.dumps({'x': [1, 1], 'target': target})}\n" * 3)
    return f"--examples={path}", "--metrics=mse"


def test_one_process_scores_a_run_and_serves_its_best(tmp_path):
    run, flags = new_run(tmp_path / "run", 1), examples(tmp_path)
    with Daemon("serve", f"--ckpt_dir={run}", *flags, "--follow=best:mse", *PORTS) as daemon:
        client = Client(daemon.expect(r"REST at (\S+)")[1], None)
        client.await_step(1)
        for step in (2, 4):
            save(run / "train", step)
            daemon.expect(f"dev  step {step} ")
        delete(run / "train", 2)
        client.await_step(2)
        assert client.ask() == (2, 2)
        assert client.metric("examples_total") == 9
        assert get(f"{client.url}/compare?dataset=dev&before=1&after=best")[0] == 200
        assert daemon.stop() == 0
    assert {step: each["mse"] for step, each in qualities(run).items()} == {1: 9, 2: 0, 4: 36}
    assert list((run / "decoder_dev" / "best").glob("ckpt-00000002.index"))

    # The decoder alone goes on in the same files, and finds nothing to do again.
    shutil.rmtree(run / "serve_pins")
    alone = decoder(f"--ckpt_dir={run}", *flags, "--once")
    assert alone.returncode == 0 and "0 scored" in alone.stderr, alone.stderr


def test_examples_that_cannot_be_scored_end_the_server(tmp_path):
    run, flags = new_run(tmp_path / "run", 1), examples(tmp_path, target=(6, 6, 6))
    done = decoder("serve", f"--ckpt_dir={run}", *flags, *PORTS)
    assert done.returncode == 2 and "the target has shape [3]" in done.stderr


def joined(*arguments):
    flags = parse_flags("--ckpt_dir=run", *arguments)
    return serve_and_score.joined(flags, serve.serve_settings(flags))


def test_the_two_jobs_agree_on_the_metric_and_the_dataset():
    serving, scoring = joined("--examples=a,b", "--dataset=news,law", "--follow=best:chrf")
    assert (scoring.dataset_names, serving.policy.dataset) == (["news", "law"], "news")
    assert (scoring.best_metric, scoring.keep_best) == ("chrf", 1)
    assert serving.batch_size == scoring.examples.batch_size
    assert joined("--examples=a", "--follow=best:chrf", "--keep_best=0")[1].keep_best == 0
    assert joined("--scorer=a:b", "--dtype=int8", "--draft_tokens=0")[1].scorer == "a:b"
    assert joined("--dataset=news")[1] is None


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["--metrics=mse"], "needs --examples"),
        (["--examples=a", "--follow=best"], "name the metric"),
    ],
)
def test_flags_that_cannot_work_are_named(flags, cause):
    with pytest.raises(BadInputError, match=cause):
        joined(*flags)


def test_a_scorer_waits_for_requests_but_not_for_ever(monkeypatch):
    now, server = [0.0], types.SimpleNamespace(is_busy=False)
    clock = types.SimpleNamespace(
        monotonic=lambda: now[0], sleep=lambda seconds: now.__setitem__(0, now[0] + seconds)
    )
    monkeypatch.setattr(serve_and_score, "time", clock)
    listener = serve_and_score._GivingWay(server)

    def wait_after(seconds_scored):
        clock.sleep(seconds_scored)
        began = now[0]
        listener.progress("dev", 1, 0, 0)
        return round(now[0] - began, 1)

    assert wait_after(0.1) == 0
    server.is_busy = True
    assert (wait_after(0.1), wait_after(60)) == (0.9, 5)
