"""Encoders through whole commands, and through OpenAI's own client."""

import base64
import concurrent.futures
import json
import threading

import numpy as np
import openai
import pytest
import scipy.special
import scipy.stats
import sklearn.metrics

from predictor.encoding.instance import EncoderInstance
from runner.average.job import AverageSettings, average
from tests.language.encoders import answers, encoder, loaded
from tests.language.support import client_of, edited
from tests.processes import PATIENCE, Daemon, decoder, wait_for
from tests.runner.decode.support import qualities
from tests.runner.serve.exports import entry, write_config
from tests.runner.serve.servers import serving

LABELS = ["entails", "neutral", "contradicts"]


def add(run, step, name, change=lambda tensors: None):
    """A Trainer's checkpoint, which appears whole."""
    run.mkdir(exist_ok=True)
    staged = edited(encoder(name), run.with_name(f"staged-{step}"), change)
    (staged / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    return staged.rename(run / f"checkpoint-{step}")


def shifted(tensors):
    name = next(each for each in tensors if each.endswith("layer.1.output.LayerNorm.bias"))
    tensors[name] = tensors[name] + np.linspace(-2, 2, 32, dtype="f")


def write_rows(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def assert_close(found, right):
    np.testing.assert_allclose(found, right, atol=1e-4, rtol=0)


def without_tensorflow(daemon):
    with open(f"/proc/{daemon.popen.pid}/maps") as maps:
        return "tensorflow" not in maps.read()


def test_a_run_of_classifiers_is_scored_and_compared(tmp_path):
    right, run = answers("bert")["pairs"], tmp_path / "run"
    # Labels may be names or ids, even in one file.
    targets = [LABELS[label] if n % 2 else label for n, label in enumerate(right["labels"])]
    rows = zip(answers("pairs"), targets, strict=True)
    dev = write_rows(
        tmp_path / "dev.jsonl", ({"premise": a, "hypothesis": b, "label": t} for (a, b), t in rows)
    )
    add(run, 1, "bert")
    with Daemon(
        f"--ckpt_dir={run}", f"--examples={dev}", "--best_metric=f1", "--keep_best=1"
    ) as daemon:
        daemon.expect("step 1 ")
        add(run, 2, "bert", shifted)
        daemon.expect("step 2 ")
        assert without_tensorflow(daemon) and daemon.stop() == 0
    found, chosen = qualities(run), np.argmax(right["logits"], 1)
    assert found[1] == pytest.approx(
        {
            "loss": right["loss"],
            "accuracy": sklearn.metrics.accuracy_score(right["labels"], chosen),
            "f1": sklearn.metrics.f1_score(right["labels"], chosen, average="macro"),
            "matthews": sklearn.metrics.matthews_corrcoef(right["labels"], chosen),
        },
        abs=1e-4,
    )
    assert found[2]["loss"] != found[1]["loss"]
    compared = decoder("report", f"--ckpt_dir={run}", "--compare=1,2", "--format=json")
    differences = json.loads(compared.stdout)["scores"]
    assert all(differences[name]["interval"] for name in ("f1", "matthews", "loss"))


def test_the_mean_of_sentence_models_keeps_their_modules(tmp_path):
    for step in (1, 2):
        add(tmp_path / "run", step, "sentences")
    settings = AverageSettings(
        ckpt_dir=f"{tmp_path}/run", steps="1,2", output_dir=f"{tmp_path}/mean"
    )
    found = loaded(average(settings).path)(text=answers("texts"))
    assert_close(found["embedding"], answers("sentences"))


def scored(tmp_path, name, rows, *flags):
    add(run := tmp_path / "run", 1, name)
    dev = write_rows(tmp_path / "dev.jsonl", rows)
    done = decoder(f"--ckpt_dir={run}", f"--examples={dev}", "--once", *flags)
    return qualities(run)[1] if done.returncode == 0 else done.stderr


def test_an_embedding_model_is_scored_by_the_correlation_of_its_cosines(tmp_path):
    texts, vectors, scores = answers("texts"), np.array(answers("sentences")), [3, 1, 4, 1, 5, 9, 2]
    rows = [
        {"sentence1": texts[0], "sentence2": t, "score": s}
        for t, s in zip(texts[1:], scores, strict=True)
    ]
    cosines = vectors[1:] @ vectors[0]
    right = {"spearman": scipy.stats.spearmanr(cosines, scores)[0]}
    right["pearson"] = scipy.stats.pearsonr(cosines, scores)[0]
    assert scored(tmp_path, "sentences", rows) == pytest.approx(right, abs=1e-3)


def test_predict_writes_each_rows_labels_and_a_bad_row_costs_no_other(tmp_path):
    rows = [{"text": a, "text_pair": b} for a, b in answers("pairs")]
    given = write_rows(tmp_path / "in.jsonl", [*rows, {"text": 5}, answers("texts")[0]])
    flags = f"--ckpt_dir={encoder('bert')}", f"--input={given}", f"--output={tmp_path}/out"
    done = decoder("predict", *flags)
    assert done.returncode == 1 and "1 of 8 rows failed" in done.stderr, done.stderr
    found = [
        json.loads(line)["outputs"] for line in (tmp_path / "out.jsonl").read_text().splitlines()
    ]
    right = [*answers("bert")["pairs"]["logits"], answers("bert")["texts"]["logits"][0]]
    assert_close([each["logits"] for each in found], right)
    assert [each["label"] for each in found] == [LABELS[n] for n in np.argmax(right, 1)]


def test_preflight_needs_only_the_config(tmp_path):
    config = {"model_type": "bert", "architectures": ["BertForSequenceClassification"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    done = decoder("preflight", f"--ckpt_dir={tmp_path}", "--tpu_topology=v5e:1x1", "--json")
    verdict = json.loads(done.stdout)
    # This is the count that transformers gives for bert-base with two labels.
    assert verdict["fits"] and verdict["weight_bytes"] == 4 * 109_483_778


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    names = {"embedder": "sentences", "ranker": "roberta", "judge": "bert"}
    for name, source in names.items():
        add(root / name, 1, source)
    entries = [entry(name, root / name) for name in names]
    config = write_config(root / "models.config", *entries)
    with serving(f"--model_config_file={config}") as server:
        yield server


def test_embeddings_come_back_through_the_openai_package(server):
    create, texts = client_of(server).embeddings.create, answers("texts")
    right = np.array(answers("sentences"))

    def vectors(**asked):
        return np.array([each.embedding for each in create(model="embedder", **asked).data])

    assert_close(vectors(input=texts), right)
    assert_close(vectors(input=texts[0], encoding_format="float"), right[:1])
    assert_close(vectors(input=texts, extra_body={"prompt_name": "query"}), answers("queries"))
    packed = create(model="embedder@1", input=texts[1], encoding_format="base64")
    assert_close(np.frombuffer(base64.b64decode(packed.data[0].embedding), "<f4"), right[1])
    assert (packed.model, packed.usage.prompt_tokens) == ("embedder@1", 5)
    short = right[:, :5] / np.linalg.norm(right[:, :5], axis=1, keepdims=True)
    assert_close(vectors(input=texts, dimensions=5), short)
    ids = [[2, 7, 8, 3], [2, 9, 3]]
    alone = loaded(encoder("sentences"))
    assert_close(vectors(input=ids), [alone("ids", ids=[each])["embedding"][0] for each in ids])
    assert_close(vectors(input=ids[0]), vectors(input=ids[:1]))
    labels = {"subgraph": "embedder/embeddings", "status": "OK"}
    wait_for(lambda: server.metric("request_latency_seconds_count", **labels) == 8)


def test_documents_are_ranked_as_the_cross_encoder_ranks_them(server):
    documents, right = list(filter(None, answers("texts"))), np.array(answers("ranked"))
    asked = {"query": documents[0], "documents": [{"text": documents[0]}, *documents[1:]]}
    status, reply, step = server.post(asked | {"top_n": 3}, "/v1/rerank")
    best = np.argsort(-right)[:3].tolist()
    assert (status, step, [each["index"] for each in reply["results"]]) == (200, 1, best)
    assert_close([each["relevance_score"] for each in reply["results"]], right[best])
    assert reply["results"][0]["document"] == {"text": documents[best[0]]}


def test_callers_share_a_run_and_a_bad_one_fails_alone(server, monkeypatch):
    sizes, opened, run = [], threading.Event(), EncoderInstance.run

    def held(self, signature, feeds, fetches):
        sizes.append(len(feeds["text"]))
        assert opened.wait(PATIENCE)
        return run(self, signature, feeds, fetches)

    def ask(text, prompt_name="document"):
        asked = {"model": "embedder", "input": text, "prompt_name": prompt_name}
        return server.post(asked, "/v1/embeddings")

    monkeypatch.setattr(EncoderInstance, "run", held)
    with concurrent.futures.ThreadPoolExecutor(9) as pool:
        bad = pool.submit(ask, "a", "title")
        wait_for(lambda: sizes)
        replies = [pool.submit(ask, text) for text in answers("texts")]
        wait_for(lambda: server.calls() == 9)
        opened.set()
    assert bad.result()[0] == 400 and max(sizes) > 1
    assert_close(
        [each.result()[1]["data"][0]["embedding"] for each in replies], answers("sentences")
    )


@pytest.mark.parametrize(
    "route, body, said",
    [
        ("/v1/embeddings", {"input": []}, "input must be"),
        ("/v1/embeddings", {"input": ["a", [1]]}, "input must be"),
        ("/v1/embeddings", {"input": [-1]}, "input must be"),
        ("/v1/embeddings", {"input": [9000]}, "the id 9000 is outside"),
        ("/v1/embeddings", {"input": [1] * 21}, "21 tokens, and must have 1 to 20"),
        ("/v1/embeddings", {"input": "a", "dimensions": 17}, "only 16 dimensions"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "float or base64"),
        ("/v1/embeddings", {"input": "a", "model": "ranker"}, "'ranker' answers '/v1/rerank'"),
        ("/v1/rerank", {"query": "a", "documents": [1]}, "documents must be"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "model": "judge"}, "judge:predict"),
        ("/v1/chat/completions", {}, "'embedder' answers '/v1/embeddings'"),
        ("/detokenize", {"model": "judge", "tokens": [9000]}, "ids are from 0 to"),
    ],
)
def test_a_mistake_is_a_400_in_openais_form(server, route, body, said):
    status, reply, _ = server.post(body, route)
    assert status == 400 and said in reply["error"]["message"]


def test_a_model_is_described_to_openais_client_and_to_tensorflow_servings(server):
    client = client_of(server)
    names = [each.id for each in client.models.list()]
    assert sorted(names) == ["embedder", "judge", "ranker"]
    assert [client.models.retrieve(name).id for name in (*names, "judge@1")] == [*names, "judge@1"]
    for name in ("other", "judge@7"):
        with pytest.raises(openai.NotFoundError) as refused:
            client.models.retrieve(name)
        assert refused.value.code == "model_not_found"
    with pytest.raises(openai.NotFoundError, match="'embedder' answers '/v1/embeddings'"):
        client.moderations.create(input="a")
    for path in ("/v1/models/judge", "/v1/models/judge/versions/1"):
        assert server.get(path)[1]["model_version_status"][0]["state"] == "AVAILABLE"


def test_a_text_is_tokenized_as_the_model_reads_it(server):
    ids, asked = answers("bert")["texts"]["ids"][1], {"model": "judge", "prompt": "a dog"}
    reply = server.post(asked | {"return_token_strs": True}, "/tokenize")[1]
    assert (reply["tokens"], reply["count"], reply["max_model_len"]) == (ids, 4, 32)
    assert [each.strip() for each in reply["token_strs"]] == ["[CLS]", "a", "dog", "[SEP]"]
    bare = server.post(asked | {"add_special_tokens": False}, "/tokenize")[1]["tokens"]
    assert server.post({"model": "judge", "tokens": bare}, "/detokenize")[1] == {"prompt": "a dog"}


def test_a_classifier_answers_predict_and_kserve(server):
    texts, right = answers("texts"), answers("bert")["texts"]["logits"]
    found = server.post({"instances": texts}, "/v1/models/judge:predict")[1]["predictions"]
    assert_close([each["logits"] for each in found], right)
    assert_close([each["scores"] for each in found], scipy.special.softmax(right, 1))
    given = {"name": "text", "shape": [1], "datatype": "BYTES", "data": texts[:1]}
    reply = server.post(
        {"inputs": [given], "outputs": [{"name": "label"}]}, "/v2/models/judge/infer"
    )
    assert reply[1]["outputs"][0]["data"] == [LABELS[np.argmax(right[0])]]
    described = server.get("/v1/models/judge/metadata")[1]["metadata"]["signature_def"]
    assert described["signature_def"]["text"]["inputs"]["text"]["dtype"] == "DT_STRING"


def test_embeddings_follow_the_run_through_a_rollout_and_a_lost_device(tmp_path):
    def overflow(tensors):
        tensors["encoder.layer.0.intermediate.dense.weight"] *= 1e37
        tensors["encoder.layer.0.output.dense.weight"] *= 1e37

    add(run := tmp_path / "run", 1, "sentences")
    trial = "--canary=0.5", "--rollout_requests=3", "--rollout_seconds=0", "--rollout_slowdown=1e6"
    with serving(f"--ckpt_dir={run}", *trial) as server:

        def ask():
            status, reply, step = server.post({"input": answers("texts")[0]}, "/v1/embeddings")
            if status == 200:
                is_old = np.allclose(
                    reply["data"][0]["embedding"], answers("sentences")[0], atol=1e-4
                )
                assert is_old == (step == 1)
            return step

        assert ask() == 1
        add(run, 2, "sentences", overflow)
        assert "NaN" in server.rejection(2)
        add(run, 3, "sentences", shifted)
        wait_for(lambda: server.metric("rollout", state="on trial"))
        assert {ask(), ask()} == {1, 3}
        wait_for(lambda: ask() and server.metric("rollout", state="promoted"))
        loads = server.metric("phase_duration_seconds_count", phase="warm_up")
        server.lose_the_device()
        wait_for(lambda: server.metric("phase_duration_seconds_count", phase="warm_up") > loads)
        wait_for(lambda: ask() == 3)
