"""A failed read never means that a file is absent, and a copy is as private as its source."""

import os

import pytest
import tensorflow as tf

from heartbeat.errors import UnfinishedCheckpointError
from predictor import files
from predictor.checkpoints.layouts.saved_model import SAVED_MODEL
from tests.predictor.checkpoints.folders import found_in, write


def test_an_outage_on_another_scheme_is_not_an_empty_directory(tmp_path, monkeypatch):
    (tmp_path / "ckpt-1.index").touch()
    run = f"file://{tmp_path}"
    assert (files.names_in(run), files.is_directory(run)) == (["ckpt-1.index"], True)
    assert (files.names_in(f"{run}/none"), files.is_directory(f"{run}/none")) == ([], False)

    def fail(*_):
        raise tf.errors.UnavailableError(None, None, "the store is down")

    # These are the calls by which gfile asks a file system.
    from tensorflow.python.lib.io import file_io

    monkeypatch.setattr(file_io._pywrap_file_io, "IsDirectory", fail)
    with pytest.raises(OSError, match="could not be listed"):
        files.names_in(run)
    monkeypatch.setattr(file_io._pywrap_file_io, "Stat", fail)
    for ask in (files.names_in, files.is_directory, files.stamps_under):
        with pytest.raises(tf.errors.UnavailableError):
            ask(run)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644])
def test_a_copy_is_as_private_as_its_source(tmp_path, mode):
    source, new, old = (tmp_path / name for name in ("source", "new", "old"))
    for path, its_mode in ((source, mode), (old, 0o644)):
        path.write_text(path.name)
        path.chmod(its_mode)
    umask = os.umask(0o022)
    try:
        for target in (new, old):
            files.copy(str(source), str(target))
            assert (target.read_text(), target.stat().st_mode & 0o777) == ("source", mode)
    finally:
        os.umask(umask)


def test_a_saved_model_that_is_exported_again_waits_for_its_graph(tmp_path):
    write(tmp_path / "1" / "saved_model.pb", "the old graph", age=600)
    write(tmp_path / "1" / "variables" / "variables.data-00000-of-00001", "new", age=-1)
    with pytest.raises(UnfinishedCheckpointError, match="is being rewritten"):
        SAVED_MODEL.require_whole(found_in(tmp_path, SAVED_MODEL)[0])
    write(tmp_path / "1" / "saved_model.pb", "the new graph")
    SAVED_MODEL.require_whole(found_in(tmp_path, SAVED_MODEL)[0])
