"""The scorer against TRL: the same tokens count, and the loss is its eval_loss."""

import hashlib
import json
import os
import pickle
import subprocess
import zipfile

import numpy as np
import pytest

from heartbeat.errors import BadInputError
from predictor.models.hugging_face import hub
from runner.decode.scorers.example_files import FileRow
from runner.decode.scorers.language.examples import example_of
from runner.decode.scorers.language.formats import Reading
from runner.decode.scorers.language.rows import rows_of
from runner.decode.scorers.language.trainer_settings import TrainerSettings, trainer_settings
from tests import runs
from tests.language.support import PYTHON, SMALL, client_of, made, model_at
from tests.processes import Daemon, Process, decoder, wait_for
from tests.runner.decode.support import qualities
from tests.runner.serve.servers import serving_process

USER = {"role": "user", "content": "2+2"}


def formats():
    return made("formats", "case_trl")


def read(rows, target_field="target"):
    found = [FileRow(f"line {n}", n, row) for n, row in enumerate(rows, 1)]
    return rows_of(found, Reading(target_field))


def examples(name, rows=None, trainer=None):
    path = formats()[0] / name
    rows = rows or map(json.loads, path.with_suffix(".jsonl").read_text().splitlines())
    tokenizer = model_at(str(path)).tokenizer_at(None)
    trainer = trainer or trainer_settings(str(path))
    return [example_of(row, tokenizer, trainer) for row in read(rows)], tokenizer


def test_every_format_gives_the_ids_and_labels_of_trl():
    for name, right in formats()[1].items():
        ours = [(e.ids, e.counted) for e in examples(name)[0] if any(e.counted)]
        assert ours == [
            (row["input_ids"], [False] + [label != -100 for label in row["labels"][1:]])
            for row in right["rows"]
        ], name


def test_the_loss_is_trls_eval_loss_over_batches_of_unequal_rows(tmp_path):
    (path, right), name = formats(), "assistant_only"
    flags = f"--ckpt_dir={path / name}", f"--examples={path / name}.jsonl", "--metrics=loss"
    done = decoder(*flags, f"--output_dir={tmp_path}", "--once", *SMALL)
    assert done.returncode == 0, done.stderr
    (found,) = qualities(tmp_path).values()
    assert found["loss"] == pytest.approx(right[name]["loss"], rel=1e-4)


def test_a_model_that_says_what_it_was_taught_matches_its_target():
    for name in ("prompt", "messages", "qwen3", "no_thinking", "tools"):
        found, tokenizer = examples(name)
        for example in found:
            question = example.question
            whole, prompt = map(tokenizer.decode, (example.ids, question.prompt.ids))
            assert question.answer_in(whole.removeprefix(prompt)) == question.targets[0], name
    assert examples("tools")[0][0].question.targets[0].startswith('<tool_call>\n{"name": "add"')
    question = examples("qwen3")[0][0].question
    assert question.targets == ["[sum]4"]
    assert question.answer_in("<think>\n2 and 2\n</think>\n\n[sum]4") == "[sum]4"
    assert question.answer_in("<think>\n\n</think>\n\n4") == "4"
    assert question.answer_in("[sum] 4") == "[sum] 4"


def test_without_trl_only_the_last_message_counts():
    rows = [{"messages": [USER, {"role": "assistant", "content": "4"}]}]
    (example,), tokenizer = examples("messages", rows, TrainerSettings())
    assert tokenizer.decode(example.ids[example.counted.index(True) :]) == "4<|im_end|>\n"


def test_turns_that_a_template_rewrites_are_refused_and_not_guessed():
    rows = [{"messages": [USER, {"role": "assistant", "content": "4"}] * 2}]
    with pytest.raises(BadInputError, match="rewrites earlier turns"):
        examples("assistant_only_qwen3", rows)


@pytest.mark.parametrize(
    "row, message",
    [
        ({"text": "### Task: add\n### Answer: 4</s>", "output": "4"}, "it holds the answer"),
        ({"prompt": "a", "output": "b", "tools": [{"name": "add"}]}, "needs 'messages'"),
        ({"messages": [USER], "output": "4", "tools": "add"}, "'tools' is not JSON"),
        ({"messages": [USER], "output": "4", "system": "Be brief."}, "'system' would change"),
        ({"text": "a", "input_ids": [1, 2]}, "'input_ids' would change"),
        ({"prompt": "a", "completion": "b", "output": "c"}, "both a 'completion' and a target"),
    ],
)
def test_a_column_that_cannot_be_used_is_refused(row, message):
    with pytest.raises(BadInputError, match=f"line 1: .*{message}"):
        read([row], "output")


def test_a_text_that_does_not_hold_its_target_is_the_prompt():
    (row,) = read([{"text": "A fine film.", "target": " good"}])
    assert (row.prompt, row.completion) == ("A fine film.", " good")


def test_the_trainers_settings_are_read_without_being_run(tmp_path):
    class MakesADirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    settings = {"other": MakesADirectory(), "dataset_text_field": "text", "max_length": 7}
    with zipfile.ZipFile(tmp_path / "training_args.bin", "w") as archive:
        archive.writestr("training_args/data.pkl", pickle.dumps(settings, 2))
    assert trainer_settings(str(tmp_path)) == TrainerSettings(is_trl=True, max_length=7)
    assert not (tmp_path / "made").exists()


@pytest.mark.language
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("base", ["tiny", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_run_that_is_killed_and_resumed_is_scored_live_and_its_best_is_served(tmp_path, base):
    run, dev, saved = tmp_path / "run", tmp_path / "dev.jsonl", []
    rows = [
        {
            "prompt": [{"role": "user", "content": f"{a}+{b}"}],
            "completion": [{"role": "assistant", "content": f"[sum]{a + b}"}],
        }
        for a, b in [(1, 2), (2, 2), (30, 45)]
    ]
    dev.write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = [PYTHON, runs.MODELS / "case_trl.py", "train"]
    command += [base if base == "tiny" else hub.fetch(base), run, dev]
    options = {"stdin": subprocess.PIPE, "env": os.environ | {"HF_HUB_OFFLINE": "1"}}
    engine = "--batch_size=4", "--cache_mib=32"

    def await_score(trainer, step):
        saved.append(json.loads(trainer.expect(rf'saved (\{{"step": {step},.*)\n')[1]))
        loss = {"loss": pytest.approx(saved[-1]["loss"], rel=1e-3, abs=1e-4)}
        wait_for(lambda: qualities(run).get(step) == loss, f"the trainer's loss, {saved[-1]}")

    def go_on(trainer):
        print(file=trainer.popen.stdin, flush=True)

    flags = f"--examples={dev}", "--metrics=loss", "--keep_best=1", "--best_metric=loss"
    with Daemon(f"--ckpt_dir={run}", *flags, *engine) as daemon:
        daemon.expect("waiting for a training run")
        with Process(command, **options) as trainer, trainer.popen.stdin:
            for step in (2, 4):
                await_score(trainer, step)
                go_on(trainer)
            await_score(trainer, 6)
            trainer.kill()
        with Process([*command, run / "checkpoint-2"], **options) as trainer, trainer.popen.stdin:
            for step in (4, 6, 8):
                await_score(trainer, step)
                go_on(trainer)
            assert trainer.wait() == 0
        assert daemon.wait() == 0

    best = min(saved, key=lambda each: each["loss"])
    print(*saved, sep="\n")
    assert best in saved[1:3], "the best must be one that the resumed trainer wrote over"
    kept = [path.read_bytes() for path in run.glob("**/best/*/model.safetensors")]
    assert [hashlib.sha256(content).hexdigest() for content in kept] == [best["weights"]]

    with serving_process(f"--ckpt_dir={run}", "--follow=best:loss", *engine) as server:
        server.await_step(best["step"])
        losses = []
        for row in json.loads(trainer.expect(r"scored (\[.*)\n")[1]):
            asked = {"prompt": row["input_ids"], "echo": True, "logprobs": 0, "max_tokens": 0}
            reply = client_of(server).completions.create(model="default", **asked)
            found = zip(reply.choices[0].logprobs.token_logprobs, row["labels"], strict=True)
            losses.append([-logprob for logprob, label in found if label != -100])
    # The trainer's batches are of two rows and of one.
    served = (2 * np.mean(losses[0] + losses[1]) + np.mean(losses[2])) / 3
    assert served == pytest.approx(best["loss"], rel=1e-3, abs=1e-4)
