"""`decoder generate`, as real processes."""

import json
import os

import pytest

from tests.runner.generate.support import LINES, generate
from tests.runner.generate.test_prompts import letters_model


def test_by_default_untidy_files_give_lingvos_ids_in_their_own_order(tmp_path, expected):
    untidy = "".join(f"  {line.replace(' ', '  ').strip()} \r\n\r\n" for line in LINES[:100])
    (tmp_path / "a.txt").write_bytes(untidy.encode("utf-8-sig"))
    (tmp_path / "b.txt").write_bytes("".join(LINES[100:]).encode("utf-16"))
    done = generate(f"--input={tmp_path}/?.txt", f"--output={tmp_path}/out.tsv", "--noadd_bos")
    assert done.returncode == 0, done.stderr
    assert "engine: pjrt on cpu" in done.stderr
    assert (tmp_path / "out.tsv").read_text() == "".join(expected)
    assert sorted(os.listdir(tmp_path)) == ["a.txt", "b.txt", "out.tsv"]


def test_text_from_a_pipe_with_every_beam_until_a_bad_line(tmp_path, reference):
    import sentencepiece

    (tmp_path / "letters.model").write_bytes(letters_model())
    pieces = sentencepiece.SentencePieceProcessor(model_proto=letters_model())
    done = generate(
        *("--engine=session", "--input=-", f"--spm_model={tmp_path}/letters.model"),
        *("--output_format=jsonl", "--output_all_samples", "--prefix_max_len=20"),
        input="a café\n\n" + "long " * 9,
    )
    assert done.returncode == 2
    assert "error: standard input, line 3: the prompt is too long" in done.stderr
    (row,) = map(json.loads, done.stdout.splitlines())
    (beams,) = reference.decode([[0, *pieces.encode("a café")]])
    assert (row["prompt"], row["line"]) == ("a café", 1)
    assert [beam["ids"] for beam in row["beams"]] == [ids for ids, _ in beams]
    assert [b["score"] for b in row["beams"]] == pytest.approx([s for _, s in beams], abs=1e-4)


def test_a_bad_line_in_a_file_stops_the_job_before_it_writes(tmp_path):
    (tmp_path / "in.txt").write_text("25 26\n\n27 32\n")
    done = generate(f"--input={tmp_path}/in.txt", f"--output={tmp_path}/out.tsv")
    assert done.returncode == 2
    assert f"error: {tmp_path}/in.txt, line 3: the id 32 is outside the vocabulary" in done.stderr
    assert os.listdir(tmp_path) == ["in.txt"]


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["--input=absent.txt"], "there is no file absent.txt"),
        ([], "--input is needed"),
        ([f"--input={__file__}", f"--output={__file__}"], "both an input and an output"),
        (["--input=-", "--engine=tpu"], "needs --tpu"),
    ],
)
def test_bad_flags_are_refused_at_once(flags, cause):
    done = generate(*flags)
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
