"""Reading files as people save them."""

import gzip
import os
import threading

import pytest

from heartbeat.errors import BadInputError, StoppedError
from runner.rows.lines import expand, read_lines
from runner.rows.read_ahead import ReadAhead

TEXT = "1 2\n\n \t\nnaïve\u2028café\n3"
SAVED = {
    "plain": TEXT.encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n").encode() + b"\r\n\r\n",
    "cr": TEXT.replace("\n", "\r").encode(),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": TEXT.encode("utf-16-le"),
    "big-endian": TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "gzip": gzip.compress(TEXT.encode("utf-16")),
    "joined gzips": gzip.compress(TEXT[:4].encode()) + gzip.compress(TEXT[4:].encode()),
    "joined boms": b"".join(line.encode("utf-8-sig") for line in TEXT.splitlines(True)[:4])
    + "café\n3\x1a".encode(),
}


def read(tmp_path, content, **options):
    (tmp_path / "in").write_bytes(content)
    return list(read_lines([str(tmp_path / "in")], **options))


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_every_way_to_save_a_file_gives_the_same_lines(content, tmp_path):
    found = [(line.number, line.text, line.problem) for line in read(tmp_path, content)]
    assert found == [(1, "1 2", None), (4, "naïve\u2028café", None), (5, "3", None)]


@pytest.mark.parametrize(
    "content",
    [b"", b"\xef\xbb\xbf", b"\n\r\n", gzip.compress(b"")],
    ids=["no bytes", "a bom", "blank lines", "gzip"],
)
def test_an_empty_file_has_no_lines(content, tmp_path):
    assert read(tmp_path, content) == []


def test_a_bad_line_says_why_and_the_rest_keep_their_numbers(tmp_path):
    found = read(tmp_path, b"caf\xe9\n" + b"x" * 250 + b"\na\0b\n" + b"y" * 100, longest=100)
    assert [line.number for line in found] == [1, 2, 3, 4]
    for line, problem in zip(found, ["not UTF-8", "too long", "NUL"], strict=False):
        assert problem in line.problem
    assert (found[3].problem, found[3].place) == (None, f"{tmp_path}/in, line 4")


@pytest.mark.parametrize(
    "content, cause",
    [
        (gzip.compress(b"1 2\n" * 99)[:-9], "cannot read"),
        (b"PK\x03\x04...", "zip archive"),
        ("1 2".encode("utf-16")[:-1], "cannot read"),
    ],
    ids=["a cut gzip", "a zip", "cut utf-16"],
)
def test_a_file_that_cannot_be_read_is_named(content, cause, tmp_path):
    with pytest.raises(BadInputError, match=cause):
        read(tmp_path, content)


def test_patterns_are_sorted_and_a_real_name_is_never_a_pattern(tmp_path):
    for name in ("b.txt", "a.txt", "[a].txt"):
        (tmp_path / name).touch()
    found = expand([f"{tmp_path}/[a].txt", "-", f"{tmp_path}/?.txt"])
    assert [os.path.basename(path) for path in found] == ["[a].txt", "-", "a.txt", "b.txt"]
    for pattern, cause in ((f"{tmp_path}/c*", "no file"), (str(tmp_path), "is a directory")):
        with pytest.raises(BadInputError, match=cause):
            expand([pattern])


def test_a_pipes_line_comes_without_waiting_for_more_and_a_stop_is_heard():
    reading, writing = os.pipe()
    stop = threading.Event()
    ahead = ReadAhead(read_lines([f"/dev/fd/{reading}"]), 10, stop)
    os.write(writing, b"7\n")
    assert [line.text for line in ahead.take(5, patient=False)] == ["7"]
    stop.set()
    with pytest.raises(StoppedError):
        ahead.take(5)
    os.close(writing)
    os.close(reading)


def test_reading_ahead_is_bounded_and_an_error_comes_after_the_items_before_it():
    read_so_far = []

    def items():
        for number in range(50):
            read_so_far.append(number)
            yield number
        raise BadInputError("bad")

    ahead = ReadAhead(items(), 4, threading.Event())
    assert ahead.take(10) == list(range(10))
    assert len(read_so_far) <= 10 + 4 + 1
    assert ahead.take(100) == list(range(10, 50))
    with pytest.raises(BadInputError):
        ahead.take(1)
