"""Hugging Face models by signature: through Predictor, :predict and `decoder predict`."""

import concurrent.futures
import json
import threading

import numpy as np
import pytest
from prometheus_client import CollectorRegistry

from heartbeat.errors import BadCheckpointError, BadInputError, StoppedError
from predictor import BadFeedError, Predictor
from predictor.encoding.instance import EncoderInstance
from predictor.generation.settings import LanguageSettings
from tests.language.encoders import answers, encoder
from tests.language.support import SMALL, checkpoint, made
from tests.language.test_encoders import add, assert_close, shifted, write_rows
from tests.predictor.seq2seq import support as seq2seq
from tests.processes import PATIENCE, decoder
from tests.runner.serve.servers import serving


def questions():
    lines = (made("fine_tune")[0] / "dev.jsonl").read_text().splitlines()
    return [json.loads(line)["messages"][0]["content"] for line in lines]


def texts(values):
    return [each.decode() for each in values]


def test_a_decoder_gives_the_answers_of_transformers_and_moves_between_checkpoints():
    right, registry = made("fine_tune")[1], CollectorRegistry()
    options = {"registry": registry, "batch_size": 4, "language": LanguageSettings(cache_mib=1)}
    with Predictor(checkpoint(240).parent, "chat", follow=80, **options) as predictor:
        assert isinstance(predictor, Predictor) and predictor.checkpoint == str(checkpoint(80))
        assert "prompt" in predictor.feed_keys and predictor.fetch_shapes["text"] == [None]
        assert (
            texts(predictor.Run("text", prompt=questions(), max_tokens=24))
            == right["80"]["answers"]
        )
        predictor.Load(checkpoint(240))
        (found, counts), seconds = predictor.Run(
            ["text", "tokens"], time_session_run=True, prompt=questions(), max_tokens=24
        )
        assert texts(found) == right["240"]["answers"] and seconds > 0 and counts.min() > 0
        drawn = predictor.Run(
            "text",
            subgraph_name="text",
            prompt=["a"] * 3,
            temperature=2,
            seed=[1, 2, 1],
            max_tokens=8,
        )
        assert drawn[0] == drawn[2] != drawn[1]
    labels = {"subgraph": "chat"}
    assert registry.get_sample_value("decoder_predict_latency_seconds_count", labels) == 2
    with pytest.raises(StoppedError):
        predictor.Run("text", prompt=["a"])


def test_a_call_keeps_its_checkpoint_through_a_load_and_a_bad_load_changes_nothing(
    tmp_path, monkeypatch
):
    first, given = add(tmp_path / "run", 1, "bert"), answers("texts")
    predictor, begun, loaded = Predictor(first.parent), threading.Event(), threading.Event()
    with pytest.raises(BadCheckpointError, match="of another model"):
        predictor.Load(encoder("distilbert"))
    run = EncoderInstance.run

    def slow(*arguments):
        begun.set()
        assert loaded.wait(PATIENCE)
        return run(*arguments)

    monkeypatch.setattr(EncoderInstance, "run", slow)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        running = pool.submit(predictor.Run, "logits", text=given)
        assert begun.wait(PATIENCE)
        second = add(first.parent, 2, "bert", shifted)
        predictor.Load(first.parent)
        loaded.set()
    assert_close(running.result(), answers("bert")["texts"]["logits"])
    assert predictor.checkpoint == str(second)
    assert not np.allclose(predictor.prepare("logits", "text")(given), running.result(), atol=0.01)


def test_mistakes_raise_what_they_do_for_a_graph():
    predictor = Predictor(encoder("bert"))
    with pytest.raises(KeyError, match="Available keys"):
        predictor.Run("other", text=["a"])
    assert predictor.Run(["other"], validate_fetches=False, text=["a"]) == [None]
    for feeds in ({"text": [1]}, {"text": "a"}, {"text_pair": ["a"]}):
        with pytest.raises(BadFeedError):
            predictor.Run("label", **feeds)
    with pytest.raises(BadInputError, match="tf_master is not for a Hugging Face model"):
        Predictor(encoder("bert"), tf_master="grpc://localhost:1")


def test_a_decoder_answers_predict_and_tokenizes_what_it_reads(tmp_path):
    with serving(f"--ckpt_dir={checkpoint(240)}", f"--output_dir={tmp_path}", *SMALL) as server:
        rows = [{"prompt": each, "max_tokens": 24} for each in questions()]
        found = server.post({"signature_name": "chat", "instances": rows})[1]["predictions"]
        assert [each["text"] for each in found] == made("fine_tune")[1]["240"]["answers"]
        chat = {"messages": [{"role": "user", "content": questions()[0]}]}
        ids = server.post(chat, "/tokenize")[1]["tokens"]
        reply = server.post({"prompt": ids, "temperature": 0, "max_tokens": 24}, "/v1/completions")
        assert reply[1]["choices"][0]["text"].strip() == found[0]["text"].strip()
        assert questions()[0] in server.post({"tokens": ids}, "/detokenize")[1]["prompt"]
        status, reply, _ = server.post({"input": "a"}, "/v1/embeddings")
        assert status == 400 and "answers '/v1/completions'" in reply["error"]["message"]
        assert server.get("/v1/models/checkpoint-240")[1]["id"] == "checkpoint-240"


@pytest.mark.slow
def test_a_source_is_translated_and_a_recording_transcribed(tmp_path):
    root, right = seq2seq.made()
    case = next(
        each
        for each in right["whisper"]
        if not each.keys() & {"task", "prompt", "return_timestamps"}
    )
    (tmp_path / "clip").write_bytes((root / case["audio"]).read_bytes())
    given = write_rows(
        tmp_path / "in.jsonl",
        [{"audio": "clip", "language": case.get("language", "")}, {"audio": "none"}],
    )
    done = decoder("predict", f"--ckpt_dir={root}/whisper", f"--input={given}", "--output=-")
    assert json.loads(done.stdout)["outputs"]["text"] == case["text"], done.stderr
    assert done.returncode == 1 and "cannot read" in done.stderr
    folder = seq2seq.configured(root / "t5", tmp_path / "t5", **right["searches"]["unique"])
    with Predictor(folder, batch_size=8, language=LanguageSettings(cache_mib=2)) as predictor:
        found = predictor.Run("text", prompt=[source for source, _ in right["rows"]])
    assert texts(found) == [each["text"] for each in right["t5"]["unique"]]


@pytest.mark.slow
def test_beam_writes_what_one_process_does(tmp_path):
    given = write_rows(tmp_path / "in.jsonl", answers("texts"))
    flags = "predict", f"--ckpt_dir={add(tmp_path / 'run', 1, 'bert').parent}", f"--input={given}"
    for name, rest in (("here", []), ("beam", ["--", "--runner=DirectRunner"])):
        done = decoder(*flags, f"--output={tmp_path}/{name}", *rest)
        assert done.returncode == 0, done.stderr
    assert (tmp_path / "beam.jsonl").read_text() == (tmp_path / "here.jsonl").read_text() != ""
