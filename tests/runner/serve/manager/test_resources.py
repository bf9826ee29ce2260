"""A model that cannot fit is refused before it is loaded, and the others go on serving."""

import threading

import pytest

from heartbeat import resources
from heartbeat.errors import OutOfMemoryError
from heartbeat.threads import in_daemon_thread
from tests.language.support import SMALL, folder
from tests.processes import PATIENCE, wait_for
from tests.runner.serve.exports import config_text, entry, export, reload, times, write_config
from tests.runner.serve.servers import serving

MIB = 1 << 20


@pytest.mark.parametrize(
    "group, limit, usage, prefix",
    [
        ("", "memory.max", "memory.current", ""),
        ("system.slice", "memory.max", "memory.current", ""),
        ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
)
def test_a_control_groups_limit_counts_and_its_cached_files_are_free(
    tmp_path, group, limit, usage, prefix
):
    (membership := tmp_path / "cgroup").write_text("0::/system.slice/decoder.service\n")
    (own := tmp_path / "system.slice" / "decoder.service").mkdir(parents=True)
    (own / "memory.max").write_text("max\n")
    assert resources.free_memory(tmp_path, membership) > MIB
    (limited := tmp_path / group).mkdir(exist_ok=True)
    (limited / limit).write_text("1000\n")
    (limited / usage).write_text("900\n")
    stat = f"anon 870\n{prefix}active_file 10\n{prefix}inactive_file 20\n"
    (limited / "memory.stat").write_text(stat)
    assert resources.free_memory(tmp_path, membership) == 130


def test_loads_side_by_side_do_not_count_on_the_same_memory(monkeypatch):
    free, has_looked = [1000 * MIB], threading.Event()

    def free_memory():
        has_looked.set()
        return free[0]

    def load(size):
        with resources.reserving(size, "it"):
            free[0] -= size

    monkeypatch.setattr(resources, "free_memory", free_memory)
    with resources.reserving(600 * MIB, "the first"):
        in_daemon_thread("small", lambda: load(100 * MIB)).result(PATIENCE)
        has_looked.clear()
        second = in_daemon_thread("large", lambda: load(600 * MIB))
        assert has_looked.wait(PATIENCE)
        # This is inside the first reservation, so it must not wait for that to end.
        load(600 * MIB)
    with pytest.raises(OutOfMemoryError, match="no room for it: less than 728 MiB"):
        second.result(PATIENCE)


@pytest.mark.parametrize(
    "measure, value, cause",
    [("free_memory", MIB, "of memory is free"), ("mapping_limit", 100, "vm.max_map_count")],
)
def test_a_reload_that_cannot_fit_changes_nothing(tmp_path, monkeypatch, measure, value, cause):
    first = entry("a", base := export(tmp_path / "base", 2).parent)
    config = write_config(tmp_path / "models.config", first)
    with serving(f"--model_config_file={config}", *SMALL) as server:
        with monkeypatch.context() as patch:
            patch.setattr(resources, measure, lambda: value)
            for path in (base, folder("qwen2")):
                refusal = reload(server.channel, config_text(first, entry("b", path))).details()
                assert "model 'b' cannot be loaded" in refusal and cause in refusal
                assert (times(server, "a"), times(server, "b")) == ((2, 2), 404)
        reload(server.channel, config_text(first, entry("b", base))).result()
        assert times(server, "b") == (2, 2)


def test_at_the_start_a_model_that_cannot_fit_stops_no_other(tmp_path, monkeypatch):
    # A weight of four bytes fits in this, and a language model does not.
    monkeypatch.setattr(resources, "free_memory", lambda: resources._SPARE_BYTES + 4)
    entries = entry("a", export(tmp_path / "base", 2).parent), entry("b", folder("qwen2"))
    config = write_config(tmp_path / "models.config", *entries)
    with serving(f"--model_config_file={config}", *SMALL) as server:
        wait_for(lambda: "there is no room" in server.monitor.models()["b"].trouble)
        assert (times(server, "a"), times(server, "b")) == ((2, 2), 503)


@pytest.mark.parametrize("what", ["the cache", "the model's weights"])
def test_a_language_model_whose_programs_are_shared_still_needs_memory(tmp_path, monkeypatch, what):
    first = entry("a", folder("qwen2"))
    config = write_config(tmp_path / "models.config", first)
    with serving(f"--model_config_file={config}", *SMALL) as server:
        # The cache is reserved before the weights.
        answers = iter([1 << 40] * (what != "the cache"))
        monkeypatch.setattr(resources, "free_memory", lambda: next(answers, resources._SPARE_BYTES))
        refusal = reload(server.channel, config_text(first, entry("b", folder("qwen2")))).details()
        assert f"no room for {what}" in refusal
        assert server.post({"model": "a", "prompt": "x"}, "/v1/completions")[0] == 200
