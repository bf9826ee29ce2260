"""DistilBERT, MiniLM and a cross-encoder (all Apache-2.0) from the hub, against their libraries."""

import json

import numpy as np
import pytest

from predictor import Predictor
from predictor.models.hugging_face import hub
from tests.language.support import client_of, in_transformers
from tests.runner.serve.servers import serving_process

pytestmark = pytest.mark.language

TEXTS = [
    "The lighthouse keeper climbed the stairs at dusk.",
    "What a dull, overlong film; I left at the interval.",
    "Naïve CAFÉ prices in 東京 rose 4.5% 🙂",
    "yes",
    "The tide came in over the flats, and the boats lifted one by one. " * 12,
    "A keeper tends the lamp of a lighthouse, and logs the weather each night. " * 40,
]


def in_its_library(kind, name, inputs, tmp_path):
    (tmp_path / "inputs.json").write_text(json.dumps(inputs))
    arguments = kind, hub.fetch(name), tmp_path / "inputs.json"
    return np.array(json.loads(in_transformers(*arguments, script="case_encoders")))


def test_distilbert_gives_the_logits_of_transformers(tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    with Predictor(hub.fetch(name)) as predictor:
        logits, labels = predictor.Run(["logits", "label"], text=TEXTS)
    np.testing.assert_allclose(logits, in_its_library("classify", name, TEXTS, tmp_path), atol=1e-4)
    assert labels[1] == b"NEGATIVE"


def test_minilms_embeddings_come_through_the_openai_package(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    with serving_process("--hub_model", name) as server:
        reply = client_of(server).embeddings.create(model=name, input=TEXTS)
        assert client_of(server).models.retrieve(name).id == name
        with open(f"/proc/{server.process.popen.pid}/maps") as maps:
            assert "tensorflow" not in maps.read()
    found = [each.embedding for each in reply.data]
    np.testing.assert_allclose(found, in_its_library("embed", name, TEXTS, tmp_path), atol=1e-5)


def test_passages_get_the_scores_of_the_cross_encoder(tmp_path):
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "what does a lighthouse keeper do"
    with serving_process("--hub_model", name) as server:
        results = server.post({"query": query, "documents": TEXTS}, "/v1/rerank")[1]["results"]
    right = in_its_library("rank", name, [[query, each] for each in TEXTS], tmp_path)
    assert [each["index"] for each in results] == np.argsort(-right).tolist()
    found = [each["relevance_score"] for each in results]
    np.testing.assert_allclose(found, np.sort(right)[::-1], atol=1e-4)
