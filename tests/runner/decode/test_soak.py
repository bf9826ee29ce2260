import collections
import statistics
import time

import pytest

from tests.runner.decode import soak, support
from tests.runner.decode.support import once, qualities


@pytest.mark.parametrize(
    ("checkpoints", "faults"),
    [(60, 14), pytest.param(2400, 2000, marks=[pytest.mark.soak, pytest.mark.timeout(5400)])],
)
def test_a_schedule_of_faults_leaves_what_an_undisturbed_run_does(tmp_path, checkpoints, faults):
    began, plan = time.monotonic(), soak.schedule(7, checkpoints, faults)
    run = soak.Soak(tmp_path, seed=7)
    run.run(checkpoints, plan)
    seconds = time.monotonic() - began

    once(run.undisturbed)
    once(run.replaced)
    right, earlier = qualities(run.undisturbed), qualities(run.replaced)
    steps, directory = list(range(1, checkpoints + 1)), run.log_dir / "decoder_dev"
    assert len({score["max_logit"] for score in right.values()}) == checkpoints
    assert qualities(run.log_dir) == right
    for step in steps:
        name = f"outputs-{step:08d}.jsonl"
        assert (directory / name).read_text() == (
            run.undisturbed / "decoder_dev" / name
        ).read_text()
    for step, value in run.printed:
        assert value in [f"{by[step]['max_logit']:.5g}" for by in (right, earlier) if step in by]
    assert sorted(support.processed(directory)) == steps
    events = collections.Counter(support.event_steps(directory))
    assert sorted(events) == steps
    assert {step for step, count in events.items() if count > 1} <= run.rewritten
    assert run.files_read > checkpoints
    ranked = sorted(right, key=lambda step: (-right[step]["max_logit"], step))
    kept = {int(path.stem[5:]) for path in directory.glob("best/*.index")}
    # Weights that were overwritten afterwards may have been better still.
    assert len(kept) == 2 and kept - set(ranked[:2]) <= run.rewritten
    third = len(run.usage) // 3
    before, after = (
        soak.Usage(*map(statistics.median, zip(*part, strict=True)))
        for part in (run.usage[:third], run.usage[-third:])
    )
    print(f"\ndecode: {checkpoints} checkpoints in {seconds:.0f} s, with {len(plan)} faults")
    print(dict(collections.Counter(plan.values())), before, after, sep="\n")
    assert after.megabytes < before.megabytes * 1.1
    # On the older stack, gRPC's Python runtime comes and goes with 6 threads and 4 descriptors.
    assert after.threads <= before.threads + 8
    assert after.descriptors <= before.descriptors + 6
