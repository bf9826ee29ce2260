"""Small random T5 and Whisper models, through every command."""

import contextlib
import json
import shutil
import threading
import urllib.error
import urllib.request

import jiwer
import numpy as np
import openai
import pytest
import sacrebleu
import safetensors.numpy
from absl.flags import FlagValues

from heartbeat.errors import BadInputError
from heartbeat.monitor import Monitor
from predictor.checkpoints import scores
from runner.cli import decode as decode_command
from runner.decode.job import decode
from runner.generate.formats import RowFormat
from runner.generate.job import generate
from runner.generate.settings import ContinuationSettings, GenerateSettings
from runner.rows.loop import open_rows
from runner.serve.api.openai import audio
from tests.language.support import client_of, edited
from tests.predictor.seq2seq.support import SMALL, few_sizes, made, model_at  # noqa: F401
from tests.processes import PATIENCE, decoder, wait_for
from tests.runner.serve.servers import serving


def add(run, step, family, weights=lambda tensors: None):
    run.mkdir(exist_ok=True)
    folder = edited(made()[0] / family, run / f".{step}", weights)
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    return folder.rename(run / f"checkpoint-{step}")


def scored(run, *arguments):
    """The metrics and the outputs of step 1."""
    flags = FlagValues()
    decode_command.define_flags(flags)
    flags(["decoder", f"--ckpt_dir={run}", "--once", *SMALL, *arguments])
    with contextlib.closing(decode_command.Printer()) as printer:
        decode(decode_command.decode_settings(flags), Monitor(), threading.Event(), printer)
    score = scores.parse_record((run / "decoder_dev" / scores.record_file(1)).read_text())
    outputs = scores.read_outputs(str(run / "decoder_dev" / score.outputs))
    return score.metrics, [output for _, output in outputs]


def generated(folder, path, **asked):
    options, output = model_at(folder, cache_mib=2).options, path.with_name("out.jsonl")
    settings = GenerateSettings(
        *(options.spec, str(folder), [str(path)]),
        format=RowFormat("jsonl"),
        batch_size=8,
        language=options.language,
        continuation=ContinuationSettings(**asked),
    )
    with open_rows([str(output)], settings.inputs, True) as rows:
        generate(settings, rows, Monitor(), threading.Event())
    return [json.loads(line) for line in output.read_text().splitlines()]


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def test_lines_and_references_get_transformers_bleu_and_loss(tmp_path):
    answers, run = made()[1], tmp_path / "run"
    add(run, 1, "t5")
    sources, targets = zip(*answers["rows"], strict=True)
    files = write_lines(tmp_path / "news.en", sources), write_lines(tmp_path / "news.de", targets)
    flags = f"--examples={files[0]}", f"--references={files[1]}", "--max_tokens=19"
    metrics, outputs = scored(run, *flags)
    right, losses = [each["text"] for each in answers["t5"]["greedy"]], answers["t5"]["losses"]
    assert [each["answer"] for each in outputs] == [text.strip() for text in right]
    assert metrics["chrf"] == pytest.approx(sacrebleu.corpus_chrf(right, [targets]).score)
    loss = np.average([e["loss"] for e in losses], weights=[len(e["labels"]) for e in losses])
    assert "bleu" in metrics and metrics["loss"] == pytest.approx(loss, abs=2e-4)
    with pytest.raises(BadInputError, match="source_prefix"):
        scored(run, *flags, "--source_prefix=translate: ")
    with pytest.raises(BadInputError, match=r"news.en, line 6: .* pass --truncate"):
        scored(run, *flags, "--prefix_max_len=100")

    rows = generated(run / "checkpoint-1", files[0], max_tokens=19)
    assert [row["continuation"] for row in rows] == right
    with pytest.raises(BadInputError, match="answers by greedy or beam search"):
        generated(run / "checkpoint-1", files[0], chat=True)


def test_completions_search_as_the_flags_and_the_config_say():
    (root, answers), flags = made(), ("--num_beams=4", "--source_prefix=Is ", *SMALL)
    right = answers["t5"]["beams"][4]["text"]
    with serving(f"--ckpt_dir={root / 't5'}", *flags) as server:
        client = client_of(server)
        (model,) = client.models.list()
        asked = {"model": model.id, "prompt": answers["rows"][4][0].removeprefix("Is ")}
        assert client.completions.create(**asked, max_tokens=16).choices[0].text == right
        chunks = client.completions.create(**asked, max_tokens=16, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == right
        unlimited = client.completions.create(**asked, extra_body={"min_tokens": 16})
        assert unlimited.usage.completion_tokens > 16
        for name in ("temperature", "logprobs"):
            with pytest.raises(
                openai.BadRequestError, match=f"{name} is not supported: this model"
            ):
                client.completions.create(**asked, **{name: 1})
        with pytest.raises(openai.BadRequestError, match="answers '/v1/completions'"):
            client.audio.transcriptions.create(model=model.id, file=root / "0.wav")


def test_recordings_are_scored_and_their_bytes_are_part_of_the_data(tmp_path):
    (root, answers), run = made(), tmp_path / "run"
    add(run, 1, "whisper")
    cases = [answers["whisper"][number] for number in (0, 1, 5)]
    (clips := tmp_path / "data" / "clips").mkdir(parents=True)
    for case in cases:
        shutil.copy(root / case["audio"], clips)
    rows = [
        {
            "file_name": f"clips/{c['audio']}",
            "text": "Mr. W's TWO cats!",
            "language": c.get("language"),
        }
        for c in cases
    ]
    examples = write_lines(clips.parent / "metadata.jsonl", map(json.dumps, rows))
    flags = f"--examples={examples}", "--normalize_text=english"
    metrics, outputs = scored(run, *flags)
    assert [each["response"] for each in outputs] == [case["text"] for case in cases]
    assert (outputs[0]["target"], outputs[0]["reference"]) == (
        "mister w is 2 cats",
        rows[0]["text"],
    )
    pairs = [[each[side] for each in outputs] for side in ("target", "answer")]
    assert [metrics["wer"], metrics["cer"]] == pytest.approx([jiwer.wer(*pairs), jiwer.cer(*pairs)])
    found = generated(run / "checkpoint-1", examples)
    assert [(row["prompt"], row["continuation"]) for row in found] == [
        (row["file_name"], case["text"]) for row, case in zip(rows, cases, strict=True)
    ]

    with pytest.raises(BadInputError, match="normalize_text"):
        scored(run, flags[0])
    shutil.copy(root / "2.wav", clips / "0.wav")
    with pytest.raises(BadInputError, match=r"scorer\.audio"):
        scored(run, *flags)
    (clips / "1.wav").unlink()
    with pytest.raises(BadInputError, match=r"line 2: there is no audio file .*1\.wav"):
        scored(run, *flags)


def test_the_audio_routes_give_transformers_text_and_follow_the_run(tmp_path, monkeypatch):
    (root, answers), run = made(), tmp_path / "run"
    cases = answers["whisper"]
    add(run, 1, "whisper")
    trial = "--canary=0.5", "--rollout_requests=3", "--rollout_seconds=0", "--rollout_slowdown=1e6"
    with serving(f"--ckpt_dir={run}", "--max_request_bytes=300000", *trial, *SMALL) as server:
        client = client_of(server, _strict_response_validation=True)
        (model,) = client.models.list()

        def ask(number, route=client.audio.transcriptions, **fields):
            return route.create(**{"model": model.id, "file": root / f"{number}.wav"} | fields)

        assert ask(5).text == cases[5]["text"]
        assert ask(1, language="de", response_format="text") == cases[1]["text"] + "\n"
        assert ask(4, language="en", prompt="the cat", temperature=0).text == cases[4]["text"]
        assert ask(2, client.audio.translations).text == cases[2]["text"]
        timed = ask(
            3, language="zh", response_format="verbose_json", timestamp_granularities=["segment"]
        )
        assert (timed.text, timed.language, timed.duration) == (cases[3]["text"], "chinese", 1.7)
        assert "".join(each.text for each in timed.segments).strip() == timed.text
        first = timed.segments[0]
        assert [first.start, first.end] in np.minimum(cases[3]["spans"], 1.7).round(2).tolist()
        assert 0 < first.no_speech_prob < 1
        times = f"00:00:{first.start:06.3f} --> 00:00:{first.end:06.3f}"
        assert ask(3, language="zh", response_format="vtt").startswith(f"WEBVTT\n\n{times}\n")
        srt = ask(3, language="zh", response_format="srt")
        assert srt.startswith(f"1\n{times.replace('.', ',')}\n")

        monkeypatch.setattr(audio, "MOST_SECONDS", 2)
        for name, fields in (
            ("file", {"file": root / "6.wav"}),
            ("file", {"file": ("a.wav", b"no sound")}),
            ("language", {"language": "fr"}),
            ("prompt", {"prompt": "<|en|>"}),
            ("temperature", {"temperature": 0.5}),
            ("response_format", {"response_format": "diarized_json"}),
            ("timestamp_granularities[]", {"timestamp_granularities": ["word"]}),
            ("stream", {"stream": True}),
        ):
            with pytest.raises(openai.BadRequestError) as refusal:
                ask(0, **fields)
            assert refusal.value.param == name
        with pytest.raises(openai.APIStatusError, match="413"):
            ask(0, file=("a.wav", bytes(300_001)))
        for kind in ("application/json", "multipart/form-data; boundary=b"):
            url = f"{server.url}/v1/audio/transcriptions"
            with pytest.raises(urllib.error.HTTPError, match="400"):
                request = urllib.request.Request(url, b"--b\r\n{}", {"Content-Type": kind})
                urllib.request.urlopen(request, timeout=PATIENCE)

        def step():
            reply = ask(0, client.audio.transcriptions.with_raw_response)
            return reply.headers["x-model-version"]

        add(run, 2, "whisper", lambda tensors: tensors["model.encoder.conv1.bias"].fill(1))
        wait_for(lambda: server.metric("rollout", state="on trial"))
        assert {step(), step()} == {"1", "2"}
        wait_for(lambda: step() and server.metric("rollout", state="promoted"))
        assert step() == step() == "2"
        assert server.metric("request_latency_seconds_count", subgraph="translations") == 1
        loads = server.metric("phase_duration_seconds_count", phase="warm_up")
        server.lose_the_device()
        wait_for(lambda: server.metric("phase_duration_seconds_count", phase="warm_up") > loads)
        wait_for(
            lambda: client.with_options(max_retries=8).audio.translations.create(
                model=model.id, file=root / "0.wav"
            )
        )


def test_an_average_of_marian_keeps_its_tokenizer_and_preflight_counts_one_chip(tmp_path):
    add(run := tmp_path / "run", 1, "marian")
    add(run, 2, "marian", lambda tensors: tensors["final_logits_bias"].fill(0))
    done = decoder(
        "average", f"--ckpt_dir={run}", "--steps=last:2", f"--output_dir={tmp_path}/mean"
    )
    assert done.returncode == 0, done.stderr
    (path,) = (tmp_path / "mean").rglob("model.safetensors")
    model, own = model_at(path.parent), made()[0] / "marian" / "model.safetensors"
    bias = dict(model.weights_at(str(path.parent)))["final_logits_bias"]
    np.testing.assert_allclose(bias, safetensors.numpy.load_file(own)["final_logits_bias"][0] / 2)
    labels = model.tokenizer_at(None).target(made()[1]["rows"][0][1])[1:]
    assert list(labels) == made()[1]["marian"]["losses"][0]["labels"]

    # The sizes of Flan-T5 XXL, whose 11 billion weights fit four chips but not one.
    sizes = {"d_model": 4096, "d_ff": 10240, "d_kv": 64, "num_heads": 64, "num_layers": 24}
    config = {"model_type": "t5", "feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0}
    (tmp_path / "xxl").mkdir()
    (tmp_path / "xxl" / "config.json").write_text(json.dumps(config | sizes))
    flags = "--tpu_topology=v5e:2x2", "--dtype=bfloat16", "--json"
    verdict = json.loads(decoder("preflight", f"--ckpt_dir={tmp_path}/xxl", *flags).stdout)
    assert (verdict["partitions"], verdict["fits"]) == (1, False)
    assert verdict["weight_bytes"] == pytest.approx(22e9, rel=0.01)
