"""--tasks on local tasks of every kind, against lm-eval's own command with its `hf` backend."""

import json
import os
import subprocess

import pytest

from tests import runs
from tests.language.support import SMALL, checkpoint, edited
from tests.language.tasks_support import stored, write
from tests.processes import PATIENCE, decoder

pytestmark = pytest.mark.language

WORDS = ["red", "green", "blue", "café", "naïve", "東京", "sea", "sky"]
FIRST_WORD = [{"function": "regex", "regex_pattern": r"(\w+)"}, {"function": "take_first"}]
TASKS = {
    "choosing": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "num_fewshot": 2,
        "fewshot_split": "train",
    },
    "likelihood": {"output_type": "loglikelihood", "doc_to_target": "{{word}} {{word}}!"},
    # Each text is longer than the model's context.
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_target": "{{(word ~ ' ') * 600}}"},
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": "{{word}}",
        "generation_kwargs": {"until": ["!"], "max_gen_toks": 12, "do_sample": False},
        "filter_list": [{"name": "first", "filter": FIRST_WORD}],
    },
}


@pytest.fixture
def environment(tmp_path):
    """It writes the tasks too."""
    rows = [
        {"word": word, "choices": [f"{w} {w}!" for w in WORDS[n % 4 :: 2]], "label": n % 2}
        for n, word in enumerate(WORDS)
    ]
    data = {"dataset_path": "json", "test_split": "train", "doc_to_text": "say {{word}}"}
    data["dataset_kwargs"] = {"data_files": str(write(tmp_path / "rows.jsonl", rows))}
    files = {name: {"task": name, **data, **task} for name, task in TASKS.items()}
    files["again"] = files["choosing"] | {"task": "again", "num_fewshot": 0}
    files["unsafe"] = files["writing"] | {"task": "unsafe", "unsafe_code": True}
    files["both"] = {"group": "both", "task": ["choosing", "again"]}
    files["both"]["aggregate_metric_list"] = [{"metric": "acc", "weight_by_size": True}]
    (tmp_path / "tasks").mkdir()
    for name, content in files.items():
        (tmp_path / "tasks" / f"{name}.yaml").write_text(json.dumps(content))
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    return os.environ | offline | {"HF_DATASETS_CACHE": str(tmp_path / "datasets")}


def ours(folder, environment, *flags):
    """In .venv with the extra's packages, so without PyTorch."""
    path = os.pathsep.join([str(runs.ROOT), str(runs.ROOT / ".cache" / "lm-eval")])
    flags += f"--ckpt_dir={folder}/run", f"--include_path={folder}/tasks", "--once", *SMALL
    return decoder(*flags, env=environment | {"PYTHONPATH": path})


@pytest.mark.parametrize("is_chat", [False, True], ids=["plain", "chat"])
def test_each_checkpoint_gets_the_numbers_of_lm_evals_hf_backend(tmp_path, environment, is_chat):
    (run := tmp_path / "run").mkdir()
    for step in (80, 240):
        edited(checkpoint(step), run / f"checkpoint-{step}")
    names = ["both", "likelihood", "writing", *["rolling"] * (not is_chat)]
    flags = f"--tasks={','.join(names)}", *["--apply_chat_template"] * is_chat
    done = ours(tmp_path, environment, *flags, "--best_metric=acc", "--keep_best=1")
    assert done.returncode == 0, done.stderr
    print(done.stderr, done.stdout)
    assert len(list(run.glob("decoder_both/best/checkpoint-*"))) == 1

    command = [runs.ROOT / ".cache/env-language/bin/lm_eval", "--model=hf", "--device=cpu", *flags]
    command += [f"--model_args=pretrained={checkpoint(240)},dtype=float32", "--log_samples"]
    command += [f"--include_path={tmp_path}/tasks", f"--output_path={tmp_path}/hf"]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=PATIENCE * 2, env=environment
    )
    assert done.returncode == 0, done.stderr[-3000:]
    results = json.loads(next(tmp_path.glob("hf/*/results*.json")).read_text())["results"]

    def theirs(task, prefix=""):
        return {
            prefix + key.removesuffix(",none").replace(",", "/"): value
            for key, value in results[task].items()
            if "," in key and "stderr" not in key
        }

    def replies(task):
        lines = next(tmp_path.glob(f"hf/*/samples_{task}_*")).read_text().splitlines()
        return [json.loads(line)["filtered_resps"] for line in lines]

    for name in names:
        right = theirs(name)
        if name == "both":
            right |= theirs("choosing", "choosing/") | theirs("again", "again/")
        assert stored(run, name)[0] == pytest.approx(right, rel=2e-3), name
    assert [[each["answer"]] for each in stored(run, "writing")[1]] == replies("writing")
    found = sorted(logprob for each in stored(run, "both")[1] for logprob in each["logprobs"])
    right = sorted(
        float(r[0]) for task in ("choosing", "again") for row in replies(task) for r in row
    )
    assert found == pytest.approx(right, abs=5e-3)

    compared = decoder(
        "report", f"--ckpt_dir={run}", "--dataset=both", "--compare=80,240", "--format=json"
    )
    assert json.loads(compared.stdout)["scores"]["acc"]["interval"]


def test_a_restart_goes_on_unless_the_task_has_changed(tmp_path, environment):
    (tmp_path / "run").mkdir()
    edited(checkpoint(240), tmp_path / "run" / "checkpoint-240")
    for scored in (1, 0):
        assert f"{scored} scored" in ours(tmp_path, environment, "--tasks=choosing").stderr
    for flags, message in [
        (["--tasks=choosing", "--num_fewshot=1"], "scorer.task was"),
        (["--tasks=unsafe"], "would execute the model's output"),
        (["--tasks=no_such_task"], "cannot load the task no_such_task"),
    ]:
        done = ours(tmp_path, environment, *flags)
        assert done.returncode == 2 and message in done.stderr, done.stderr
