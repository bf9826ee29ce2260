"""What every long-running command promises about the run that it is given."""

import os


def test_an_incomplete_newest_checkpoint_is_named_and_passed_over(command):
    command.make_run()
    command.write(command.train, 1)
    half_copied = command.weights_of(command.write(command.train, 2))
    os.truncate(half_copied, half_copied.stat().st_size // 2)
    command.weights_of(command.write(command.train, 3)).unlink()
    # Files that were written just now may still be arriving, and are waited for in silence.
    for path in command.train.rglob("*"):
        os.utime(path, (0, path.stat().st_mtime - 100))
    with command.start() as job:
        command.assert_answers_from(1)
        job.expect(rf"\b{command.name_of(2)}\b.* is cut short")
        job.expect(rf"\b{command.name_of(3)} (is incomplete|has no weights)")


def test_an_empty_directory_is_watched_or_else_named(command, tmp_path):
    command.make_run()
    (empty := tmp_path / "empty").mkdir()
    with command.start(*command.naming_the_model(), ckpt_dir=empty) as job:
        if command.follows:
            job.expect("decoding .* into|waiting for a (checkpoint|training run)")
            command.write(empty, 5)
            command.assert_answers_from(5)
        else:
            assert job.wait() == 2
            assert f"no checkpoint at {empty}; {empty} is empty" in job.output


def test_a_read_only_run_is_only_read(command):
    def listing():
        paths = [command.run, *command.run.rglob("*")]
        return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in paths}

    command.make_run()
    command.write(command.train, 1)
    # Permissions do not bind root, so the listing is what shows it.
    for path in (before := listing()):
        path.chmod(0o555)
    with command.start() as job:
        command.assert_answers_from(1)
        assert listing() == before
        assert job.stop() == 0
    assert listing() == before


def test_a_nan_spreads_no_further(command):
    command.make_run()
    command.write(command.train, 1)
    command.write(command.train, 2, nan=True)
    with command.start():
        command.assert_nan_is_contained(good=1, bad=2)
