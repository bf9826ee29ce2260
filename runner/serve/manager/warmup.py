"""The requests that a checkpoint must answer, without NaN, before it takes traffic."""

import dataclasses
import os
import time
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow_serving.apis import prediction_log_pb2

from heartbeat.errors import (
    BadCheckpointError,
    BadInputError,
    DeadlineError,
    WrongCheckpointError,
    excerpt,
)
from predictor import files
from predictor.engines.instance import SignatureInstance
from predictor.errors import Phase, classified
from predictor.tensors import Tensors
from predictor.tensors.signature import Signature
from runner.serve.api.tf_serving import protos
from runner.serve.api.tf_serving.examples import ExamplesRequest
from runner.serve.errors import Code, RequestError
from runner.serve.requests.inference import InferenceRequest
from runner.serve.requests.signatures import check_names, fetches_of, nan_output, signature_named
from runner.serve.settings import Limits, ServeSettings

FILE_NAME = os.path.join("assets.extra", "tf_serving_warmup_requests")
_MOST_RECORDS = 1000
_KINDS_KEPT = 16
_RENEW_SECONDS = 1.0


@dataclasses.dataclass(frozen=True)
class WarmupRequest:
    signature: str
    feeds: Tensors
    fetches: tuple[str, ...]
    timeout: float | None
    is_replay: bool = True
    """Whether this is a caller's request to an earlier version, and not one from a file."""

    def fits(self, signatures: Mapping[str, Signature]) -> bool:
        """Whether the request is safe to replay, and is valid for these signatures."""
        signature = signatures.get(self.signature)
        if signature is None or signature.has_effects:
            return False
        try:
            check_names(signature, self.feeds)
            fetches_of(signature, self.fetches)
        except RequestError:
            return False
        return not signature.misfit(self.feeds) and all(
            v.dtype == signature.feeds[k].numpy_dtype for k, v in self.feeds.items()
        )


class RecentRequests:
    """Keeps a recent request of each kind. Threads may race on it, and at worst lose one."""

    def __init__(self) -> None:
        self._requests: dict[Hashable, tuple[float, WarmupRequest]] = {}

    def note(self, request: WarmupRequest, outputs: Tensors) -> None:
        kind = request.signature, request.fetches, request.timeout, frozenset(request.feeds)
        now = time.monotonic()
        earlier = self._requests.get(kind)
        # A request that already gives NaN would get every later checkpoint rejected.
        if (earlier and now - earlier[0] < _RENEW_SECONDS) or nan_output(outputs):
            return
        self._requests.pop(kind, None)
        self._requests[kind] = now, request
        for oldest in list(self._requests)[:-_KINDS_KEPT]:
            self._requests.pop(oldest, None)

    def all(self) -> list[WarmupRequest]:
        return [request for _, request in list(self._requests.values())]


def stored_requests(
    asset_dir: str,
    signatures: Mapping[str, Signature],
    settings: ServeSettings,
    timeout: float | None,
) -> list[WarmupRequest]:
    """The requests of --warmup_file, or of the model's own file. Raises WrongCheckpointError."""
    path = settings.warmup_file or os.path.join(asset_dir, FILE_NAME)
    if not (settings.warm_up and (settings.warmup_file or files.exists(path))):
        return []
    try:
        return read_requests(path, signatures, settings, timeout)
    except BadInputError as error:
        raise WrongCheckpointError(str(error)) from error


def read_requests(
    path: str, signatures: Mapping[str, Signature], settings: ServeSettings, timeout: float | None
) -> list[WarmupRequest]:
    """The requests in a TFRecord file of PredictionLogs. Raises BadInputError."""
    requests: list[WarmupRequest] = []
    number = 0
    try:
        for number, record in enumerate(tf.compat.v1.io.tf_record_iterator(path), 1):
            if number > _MOST_RECORDS:
                raise RequestError(f"there may be at most {_MOST_RECORDS}")
            log = prediction_log_pb2.PredictionLog.FromString(record)
            if log.WhichOneof("log_type") is None:
                raise RequestError("it is not a PredictionLog")
            for inference in _requests_in(log, settings.wire.limits):
                name = inference.signature_name
                signature = signature_named(signatures, name, Code.INVALID_ARGUMENT)
                feeds = inference.feeds(signature, settings)
                fetches = fetches_of(signature, inference.output_filter)
                requests.append(WarmupRequest(signature.name, feeds, fetches, timeout, False))
    except (RequestError, DecodeError) as error:
        raise BadInputError(f"record {number} of warm-up file {path} is bad: {error}") from error
    except files.FILE_ERRORS as error:
        cause = excerpt(files.reason(error))
        raise BadInputError(f"cannot read {path} as an uncompressed TFRecord: {cause}") from error
    return requests


def _requests_in(log: Any, limits: Limits) -> Sequence[InferenceRequest]:
    kind = log.WhichOneof("log_type").removesuffix("_log")
    request = getattr(log, f"{kind}_log").request
    if kind in ("classify", "regress"):
        examples = protos.examples_of(request.input, limits)
        return [ExamplesRequest(kind, request.model_spec.signature_name, examples)]
    if kind == "multi_inference":
        return protos.tasks_of(request, limits)
    return [protos.predict_request_of(request, limits)] if kind == "predict" else []


def warm(instance: SignatureInstance, name: str, request: WarmupRequest) -> None:
    """Runs a warm-up request. Raises BadCheckpointError if it fails or gives NaN."""
    arguments = request.signature, request.feeds, request.fetches
    with classified(Phase.WARM_UP, f"'{request.signature}' of {name}"):
        try:
            outputs = instance.run(*arguments, request.timeout)
        except (tf.errors.DeadlineExceededError, DeadlineError):
            # The first call may be slow, so it gets another try with no timeout.
            outputs = instance.run(*arguments, None)
    if output := nan_output(outputs):
        raise BadCheckpointError(
            f"{name} gave NaN in output '{output}' of a warm-up of '{request.signature}'"
        )
