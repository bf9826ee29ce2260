"""`decoder generate` and `decoder preflight` on a Hugging Face folder."""

import csv
import json
import signal
import subprocess
import sys

import pytest

from predictor.backends import backend_for
from predictor.engines.pjrt import devices
from predictor.engines.pjrt.runtime import runtimes
from predictor.generation.capacity import Capacity
from predictor.generation.placement import Placement
from predictor.generation.programs import Programs
from predictor.models import hugging_face
from runner.preflight import language
from tests.language.support import SMALL, checkpoint, folder, made
from tests.processes import PATIENCE, Daemon, decoder, metric, wait_for

LLAMA_3_8B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336}
LLAMA_3_8B |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_3_8B |= {"vocab_size": 128256, "max_position_embeddings": 8192}
ITS_PARAMETERS = 8_030_261_248


def generate(*flags, **options):
    return decoder("generate", f"--ckpt_dir={checkpoint(240).parent}", *SMALL, *flags, **options)


def test_chats_from_json_lines_and_from_plain_lines_get_the_answers_of_transformers(tmp_path):
    path, right = made("fine_tune")
    chats = [json.loads(line) for line in (path / "dev.jsonl").read_text().splitlines()]
    rows = [{"id": f"row {n}", "messages": chat["messages"]} for n, chat in enumerate(chats)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\r\n" for row in rows), "utf-16")
    done = generate(
        f"--input={tmp_path}/in.jsonl", f"--output={tmp_path}/out.jsonl", "--max_tokens=24"
    )
    assert done.returncode == 0, done.stderr
    found = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [row["continuation"] for row in found] == right["240"]["answers"]
    assert (found[3]["id"], found[3]["line"]) == ("row 3", 4)
    lines = "".join(chat["messages"][0]["content"] + "\n" for chat in chats)
    piped = generate(
        "--input=-",
        "--chat",
        "--follow=80",
        "--max_tokens=24",
        "--output_format=jsonl",
        input=lines,
    )
    assert [json.loads(row)["continuation"] for row in piped.stdout.splitlines()] == right["80"][
        "answers"
    ]


def test_a_table_or_an_array_gives_the_rows_that_json_lines_do(tmp_path):
    chat = [{"role": "user", "content": "say sea"}]
    rows = [{"id": "a", "prompt": " red, sky"}, {"id": "b", "messages": chat}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "b.json").write_text(json.dumps(rows, indent=1))
    with open(tmp_path / "c.csv", "w", newline="") as file:
        cells = ["a", " red, sky", ""], ["b", "", json.dumps(chat)]
        csv.writer(file).writerows([["id", "Prompt", "messages"], *cells])
    done = generate(f"--input={tmp_path}/*", "--output_format=jsonl", "--max_tokens=4")
    found = [(r["id"], r["prompt"], r["ids"]) for r in map(json.loads, done.stdout.splitlines())]
    assert [each[:2] for each in found[:2]] == [("a", " red, sky"), ("b", "say sea")], done.stderr
    assert found == found[:2] * 3


@pytest.mark.parametrize(
    "line, flag, message",
    [
        ("Prompts for the launch", "", "in.jsonl, line 2: not JSON"),
        (
            '{"text": "a"}',
            "",
            "line 2: a row must be an object with one of 'prompt' and 'messages'",
        ),
        ('{"prompt": [5, 999]}', "", "line 2: the id 999 is outside"),
        ('{"prompt": "a", "tools": [{"name": "b"}]}', "", "line 2: 'tools' goes to the chat"),
        ('{"prompt": "a"}', "--max_tokens=600", "line 1: the prompt has 2 tokens and 600 more"),
        ('{"prompt": "a"}', "--temperature=-1", "temperature must be from 0 to 2"),
        ('{"prompt": "a"}', "--engine=session", "it runs on the pjrt engine"),
    ],
)
def test_a_mistake_is_named(tmp_path, line, flag, message):
    (tmp_path / "in.jsonl").write_text(f'{{"prompt": "a"}}\n{line}\n')
    done = generate(f"--input={tmp_path}/in.jsonl", *filter(None, [flag]))
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr


def test_a_killed_job_resumes_with_the_same_draws_and_imports_no_tensorflow(tmp_path):
    lines = [f"say {number % 7}\n" for number in range(60)]
    flags = "generate", f"--ckpt_dir={folder('qwen2')}", *SMALL, "--input=-", "--max_tokens=9"
    flags += "--temperature=1", "--seed=4"
    whole, output = decoder(*flags, input="".join(lines)).stdout, tmp_path / "out.tsv"
    assert len(set(whole.split("\n"))) > 50
    with Daemon(*flags, f"--output={output}", "--metrics_port=0", stdin=subprocess.PIPE) as job:
        job.popen.stdin.write("".join(lines[:25]))
        job.popen.stdin.flush()
        wait_for(lambda: metric(job.url, "decoder_rows_total", outcome="done") == 25)
        with open(f"/proc/{job.popen.pid}/maps") as maps:
            assert "tensorflow" not in maps.read()
        job.send(signal.SIGKILL)
        job.wait()
        job.popen.stdin.close()
    other = decoder(*flags, "--top_k=3", f"--output={output}", input="".join(lines))
    assert other.returncode == 2 and "differs in: sampling" in other.stderr
    resumed = decoder(*flags, f"--output={output}", input="".join(lines))
    assert "resuming after 25 rows" in resumed.stderr and output.read_text() == whole


@pytest.mark.skipif(not devices.libtpu_problem(), reason="with libtpu there is no estimate")
def test_preflight_estimates_from_the_config_alone(tmp_path):
    def preflight(*flags):
        return decoder("preflight", f"--ckpt_dir={tmp_path}", *flags)

    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_8B | {"torch_dtype": "bfloat16"}))
    one, four = preflight("--tpu_topology=v5e:1x1"), preflight("--tpu_topology=v5e:2x2", "--json")
    assert one.returncode == 1 and "does not fit" in one.stdout and "an estimate" in one.stdout
    verdict = json.loads(four.stdout)
    assert (four.returncode, verdict["fits"], verdict["estimate"]) == (0, True, True)
    assert verdict["compiles"] is None and verdict["partitions"] == 4
    assert verdict["weight_bytes"] == pytest.approx(2 * ITS_PARAMETERS / 4, rel=1e-3)
    assert verdict["cache_bytes"] == 6 * 16384 * 2 * 32 * 8 * 128 * 2 / 4
    assert preflight("--tpu_topology=v5e:1x1", "--dtype=int8").returncode == 0


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_an_accelerators_programs_compile_on_cpus_within_the_estimate(dtype):
    architecture = hugging_face.architecture_at(str(folder("llama2")))
    capacity = Capacity.of(architecture, backend_for("tpu", dtype), 2, 1, 1)
    needed = language.compiled_bytes(
        architecture, dtype, capacity, runtimes("cpu", 2, 1)[0].devices
    )
    assert 0 < needed < language.working_bytes(architecture, capacity)


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt2"])
def test_the_programs_lower_for_a_tpu(family):
    model, backend = hugging_face.architecture_at(str(folder(family))), backend_for("tpu", "int8")
    placement = Placement(model, backend, runtimes("cpu", 2, 1)[0].devices)
    for _, program in Programs(placement, Capacity.of(model, backend, 2, 1, 1)).all():
        text = program.trace().lower(lowering_platforms=("tpu",)).as_text()
        assert "func.func public @main" in text


def test_the_engine_itself_imports_no_tensorflow():
    code = "import sys, predictor.generation.stepped, predictor.models.open, runner.serve.server; "
    code += "assert not {'tensorflow', 'lingvo'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=PATIENCE)
