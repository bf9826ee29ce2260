"""POST /v1/embeddings and /v1/rerank. Each is a call of an encoder's signature."""

import base64
import dataclasses
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import orjson

from predictor.tensors import Tensors
from predictor.tensors.signature import Signature
from runner.serve.api.openai.fields import read_fields
from runner.serve.errors import Code, ParameterError, RequestError
from runner.serve.requests.signatures import nan_output
from runner.serve.settings import Limits, ServeSettings

_MOST_INPUTS = 2048
_MOST_IDS = 8192
_NO_TOKEN = -1


@dataclasses.dataclass(frozen=True)
class EncoderRequest:
    """An InferenceRequest, so it is batched and takes part in rollouts as a :predict does."""

    model: str
    signature_name: str
    tensors: Tensors

    output_filter = ()
    unknown_signature_code = Code.INVALID_ARGUMENT
    method = "predict"

    def feeds(self, signature: Signature, settings: ServeSettings) -> Tensors:
        return self.tensors

    def check(self, outputs: Tensors, signature: Signature) -> None:
        if name := nan_output(outputs):
            raise RequestError(f"the model gave NaN in '{name}'", Code.INTERNAL)


@dataclasses.dataclass(frozen=True)
class EmbeddingsRequest(EncoderRequest):
    is_base64: bool
    dimensions: int | None

    def encode(self, outputs: Tensors, model: str) -> bytes:
        vectors = outputs["embedding"]
        if self.dimensions:
            vectors = _shortened(vectors, self.dimensions)
        data = [
            {
                "object": "embedding",
                "index": index,
                "embedding": base64.b64encode(each.tobytes()).decode() if self.is_base64 else each,
            }
            for index, each in enumerate(np.ascontiguousarray(vectors, "<f4"))
        ]
        body = {"object": "list", "data": data, "model": model, "usage": _usage(outputs)}
        return orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)


@dataclasses.dataclass(frozen=True)
class RerankRequest(EncoderRequest):
    top_n: int | None
    returns_documents: bool

    def encode(self, outputs: Tensors, model: str) -> bytes:
        scores, results = outputs["score"], []
        for index in np.argsort(-scores, kind="stable")[: self.top_n].tolist():
            results.append({"index": index, "relevance_score": float(scores[index])})
            if self.returns_documents:
                results[-1]["document"] = {"text": self.tensors["text_pair"][index].decode()}
        head = {"id": f"rerank-{uuid.uuid4().hex}", "model": model}
        return orjson.dumps(head | {"results": results, "usage": _usage(outputs)})


def read_embeddings(
    body: bytes, headers: Mapping[bytes, bytes], limits: Limits
) -> EmbeddingsRequest:
    fields = read_fields(body, limits)
    name, rows = _inputs(fields.raw("input"))
    tensors = {name: rows}
    if prompt_name := fields.take("prompt_name", str):
        if name == "ids":
            raise ParameterError("prompt_name", "a prompt goes before texts, and not before ids")
        tensors["prompt_name"] = _strings([prompt_name]).repeat(len(rows))
    if (form := fields.take("encoding_format", str, "float")) not in ("float", "base64"):
        raise ParameterError("encoding_format", "encoding_format must be float or base64")
    fields.take("user", str)
    model, dimensions = fields.take("model", str, ""), fields.count("dimensions", None, 1)
    fields.require_none_left()
    return EmbeddingsRequest(model, name, tensors, form == "base64", dimensions)


def read_rerank(body: bytes, headers: Mapping[bytes, bytes], limits: Limits) -> RerankRequest:
    fields = read_fields(body, limits)
    if (query := fields.take("query", str)) is None:
        raise ParameterError("query", "query must be a string")
    given = fields.raw("documents")
    documents: list[Any] = [
        each.get("text") if type(each) is dict else each
        for each in (given if type(given) is list else ())
    ]
    if not (0 < len(documents) <= _MOST_INPUTS and _are_all(str, documents)):
        raise ParameterError(
            "documents", f"documents must be 1 to {_MOST_INPUTS} strings, or objects with a text"
        )
    fields.take("user", str)
    request = RerankRequest(
        fields.take("model", str, ""),
        "text",
        {"text": _strings([query]).repeat(len(documents)), "text_pair": _strings(documents)},
        fields.count("top_n", None, 1),
        fields.take("return_documents", bool, True),
    )
    fields.require_none_left()
    return request


def _inputs(given: Any) -> tuple[str, np.ndarray]:
    """The name of the signature that takes them, which is also that of its feed, and the rows."""
    rows = given if type(given) is list and not _are_all(int, given) else [given]
    if len(rows) <= _MOST_INPUTS and _are_all(str, rows):
        return "text", _strings(rows)
    if len(rows) > _MOST_INPUTS or not all(map(_are_ids, rows)):
        raise ParameterError(
            "input",
            f"input must be a string, a list of 1 to {_MOST_IDS} token ids, or a list of 1 to "
            f"{_MOST_INPUTS} of either",
        )
    ids = np.full((len(rows), max(map(len, rows))), _NO_TOKEN, np.int32)
    for padded, row in zip(ids, rows, strict=True):
        padded[: len(row)] = row
    return "ids", ids


def _are_ids(row: Any) -> bool:
    is_list = type(row) is list and 0 < len(row) <= _MOST_IDS and _are_all(int, row)
    return is_list and min(row) >= 0 and max(row) < 2**31


def _are_all(kind: type, items: Sequence[Any]) -> bool:
    return all(type(each) is kind for each in items)


def _strings(texts: Sequence[str]) -> np.ndarray:
    return np.array([text.encode() for text in texts], object)


def _shortened(vectors: np.ndarray, dimensions: int) -> np.ndarray:
    """Each keeps its length, so a model's unit vectors stay unit vectors, as OpenAI's do."""
    if dimensions > vectors.shape[1]:
        raise ParameterError("dimensions", f"this model has only {vectors.shape[1]} dimensions")
    kept = vectors[:, :dimensions]
    before, after = (np.linalg.norm(each, axis=1, keepdims=True) for each in (vectors, kept))
    return kept * (before / np.maximum(after, 1e-12))


def _usage(outputs: Tensors) -> dict[str, int]:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), int(outputs["tokens"].sum()))
