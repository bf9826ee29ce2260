"""Loading Lingvo's op libraries on an older glibc."""

import importlib.util
import io
import os
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from predictor import cache, lingvo_ops

LINGVO = Path(importlib.util.find_spec("lingvo").submodule_search_locations[0])
OPS = LINGVO / "core" / "ops" / "x_ops.so"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def required_versions(library):
    needs = ELFFile(io.BytesIO(library)).get_section_by_name(".gnu.version_r")
    entries = [entry for _, entries in needs.iter_versions() for entry in entries]
    return {entry.name for entry in entries if not entry["vna_flags"] & 2}


@pytest.mark.parametrize("path", [OPS, LINGVO / "tasks" / "car" / "ops" / "car_ops.so"])
def test_the_copy_differs_only_in_its_need_for_new_versions(path):
    original = path.read_bytes()
    before, after = required_versions(original), required_versions(lingvo_ops.relax(original))
    assert before - after == before & {"GLIBC_2.38", "GLIBCXX_3.4.32", "CXXABI_1.3.15"} != set()


def test_a_library_that_loads_is_not_copied(tmp_path):
    assert lingvo_ops.with_fallback(lambda path: path)(str(OPS)) == str(OPS)
    assert not list(tmp_path.iterdir())


def test_another_failure_is_not_hidden(tmp_path):
    def load(path):
        raise OSError("undefined symbol")

    with pytest.raises(OSError, match="undefined symbol"):
        lingvo_ops.with_fallback(load)(str(OPS))
    assert not list(tmp_path.iterdir())


def test_a_refused_library_comes_from_a_cache_keyed_by_content(tmp_path):
    def load(path):
        if "tpu-decoder" not in path:
            raise OSError("version `GLIBC_2.38' not found")
        return Path(path)

    library, original = tmp_path / "x_ops.so", OPS.read_bytes()
    library.write_bytes(original)
    copy = lingvo_ops.with_fallback(load)(str(library))
    assert library.read_bytes() == original != copy.read_bytes()

    copy.write_bytes(b"cut short")
    assert lingvo_ops.with_fallback(load)(str(library)).stat().st_size == len(original)
    library.write_bytes(original + b"\0")
    assert lingvo_ops.with_fallback(load)(str(library)) != copy


def test_a_cache_that_others_can_write_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    (tmp_path / "tpu-decoder").mkdir()
    (tmp_path / "tpu-decoder").chmod(0o777)
    assert cache.cache_dir("ops") == tmp_path / "temporary" / f"tpu-decoder-{os.getuid()}" / "ops"


def test_lingvos_own_kernels_run():
    import tensorflow as tf
    from lingvo.core import ops

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        ids = ops.ascii_to_token_id(["ab"], maxlen=4)[1]
        assert session.run(ops.id_to_ascii(ids, [2])) == [b"ab"]
