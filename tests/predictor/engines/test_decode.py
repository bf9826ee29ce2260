"""`decoder --ckpt_dir` on the engines that compile."""

import numpy as np
import pytest

from heartbeat.errors import CompileError
from predictor.engines.settings import EngineSettings, SessionSettings
from predictor.engines.tpu import system
from tests import runs
from tests.predictor.engines.support import ENGINES
from tests.processes import Worker
from tests.runner.decode import support

MODEL = "case_engines.SpelledDigitsEma"


def decoded(output_dir, **options):
    support.once(
        runs.trained("case_image.DigitsEma"), model=MODEL, output_dir=output_dir, **options
    )
    outputs = [support.pickled_outputs(output_dir / "decoder_dev", step) for step in support.STEPS]
    return support.qualities(output_dir), outputs


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return decoded(tmp_path_factory.mktemp("plain"))


def assert_same(found, expected):
    assert list(found[0]) == support.STEPS
    for step, scores in expected[0].items():
        assert found[0][step] == pytest.approx(scores, rel=1e-4)
    for ours, theirs in zip(found[1], expected[1], strict=True):
        assert len(ours) == 297
        assert [answer for answer, _ in ours] == [answer for answer, _ in theirs]
        np.testing.assert_allclose([r for _, r in ours], [r for _, r in theirs], atol=1e-4)


@pytest.mark.parametrize("engine", list(ENGINES)[1:])
def test_averaged_weights_a_short_last_batch_and_strings_give_the_same(engine, plain, tmp_path):
    assert_same(decoded(tmp_path, engine=ENGINES[engine]), plain)


def test_the_input_stays_here_when_the_program_runs_on_a_worker(plain, tmp_path):
    with Worker(lingvo_ops=False) as worker:
        found = decoded(
            tmp_path,
            engine=EngineSettings("tpu_on_cpu"),
            session=SessionSettings(worker.target),
            same_examples=False,
        )
    assert_same(found, plain)


def test_beam_search_is_refused_by_the_names_of_its_ops(tmp_path):
    run = runs.trained("case_mt.Transformer")
    with pytest.raises(CompileError, match=r"does not compile.*in the way are: .*BeamSearchStep"):
        support.once(run, output_dir=tmp_path, engine=ENGINES["pjrt"])


def test_two_datasets_share_one_initialisation_of_the_tpu(tmp_path, monkeypatch):
    """`tpu_on_cpu` looks for its job exactly where `tpu` initialises the TPU."""
    opened, real = [], system.job_with
    monkeypatch.setattr(system, "job_with", lambda *each: opened.append(1) or real(*each))
    run, datasets = runs.trained(support.DIGITS), ["dev", "test"]
    support.once(run, output_dir=tmp_path / "plain", datasets=datasets)
    support.once(
        run, output_dir=tmp_path / "tpu", datasets=datasets, engine=EngineSettings("tpu_on_cpu")
    )
    assert opened == [1]
    for name in datasets:
        found, expected = (support.qualities(tmp_path / each, name) for each in ("tpu", "plain"))
        assert found == {step: pytest.approx(each, abs=1e-4) for step, each in expected.items()}


def test_replicas_share_a_checkpoints_batches_and_keep_their_order(tmp_path):
    run = runs.trained(support.DIGITS)
    for replicas in (1, 4):
        engine = EngineSettings("pjrt", compile_cache=False, replicas=replicas)
        support.once(run, output_dir=tmp_path / str(replicas), engine=engine)
    one, four = (tmp_path / name / "decoder_dev" / "outputs-00000091.jsonl" for name in "14")
    assert one.read_text() == four.read_text() and len(one.read_text().splitlines()) == 297
