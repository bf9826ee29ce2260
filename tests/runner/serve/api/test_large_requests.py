"""A request with millions of entries is refused before they are read one by one."""

import json
import pickle

import pytest
from google.protobuf.message import DecodeError
from tensorflow_serving.apis import classification_pb2, get_model_metadata_pb2, inference_pb2

from runner.serve.api.kserve import infer
from runner.serve.api.tf_serving import classify, predict
from runner.serve.errors import RequestError
from runner.serve.schemas import kserve_pb2
from runner.serve.settings import Limits
from runner.serve.transport.grpc import large_messages
from tests.processes import PATIENCE
from tests.runner.serve.servers import request, serving

STRINGS, NAMES = 262_144, 10_000


@pytest.fixture(scope="module")
def server(rich_base):
    with serving(f"--model_base_path={rich_base}") as client:
        yield client


def read_regression(*arguments):
    return classify.read("regress", *arguments)


def kserve_strings(count):
    return {"name": str(count), "datatype": "BYTES", "shape": [count], "data": [""] * count}


@pytest.mark.parametrize(
    "read, body_of",
    [
        (predict.read, lambda n: {"instances": [""] * n}),
        (predict.read, lambda n: {"inputs": {"a": [""] * (n - 1), "b": {"b64": ""}}}),
        (infer.read, lambda n: {"inputs": [kserve_strings(1), kserve_strings(n - 1)]}),
        (read_regression, lambda n: {"examples": [{}] * n}),
    ],
)
def test_the_strings_of_a_body_are_limited_and_the_flag_allows_more(read, body_of):
    body = json.dumps(body_of(STRINGS + 1)).encode()
    with pytest.raises(RequestError, match=f"more than {STRINGS} strings"):
        read(body, {}, Limits())
    assert read(body, {}, Limits(tensor_elements=32 * (STRINGS + 1)))


@pytest.mark.parametrize(
    "instances", [[*range(50_000), -1, 2**63], [1, dict.fromkeys(map(str, range(50_000)))]]
)
def test_a_helper_hands_back_no_python_object_for_each_value(instances):
    question, _ = predict.read(json.dumps({"instances": instances}).encode(), {}, Limits())
    assert len(pickle.dumps(question, 5, buffer_callback=lambda buffer: None)) < 1000


def test_integers_that_no_one_type_holds_still_feed_a_float(server):
    values = [0] * 2000 + [-(2**63) - 1]
    status, reply, _ = server.post({"signature_name": "float64", "inputs": values})
    assert (status, reply["outputs"][-1]) == (200, -(2.0**63))
    for tail in ([], [float("nan")]):
        body = {"signature_name": "int64", "inputs": {"x": values, "unused": tail}}
        assert server.post(body)[0] == 400


def test_long_lists_in_a_message_are_refused_by_their_length(server):
    stub, spec, many = server.stub, {"name": "default"}, NAMES + 1
    filtered, repeated = request(x=[1.0]), request("string", x=[b"a"])
    filtered.output_filter.extend(["y"] * many)
    repeated.inputs["x"].tensor_shape.dim[0].size = STRINGS + 1
    examples = {"example_list": {"examples": [{}] * (STRINGS + 1)}}
    classification = classification_pb2.ClassificationRequest(model_spec=spec, input=examples)
    metadata = get_model_metadata_pb2.GetModelMetadataRequest(metadata_field=["a"] * many)
    infer = server.channel.unary_unary(
        "/inference.GRPCInferenceService/ModelInfer",
        lambda fields: kserve_pb2.ModelInferRequest(
            model_name="default", **fields
        ).SerializeToString(),
    )
    strings = {"name": "x", "datatype": "BYTES", "shape": [STRINGS + 1]}
    for method, message, reason in (
        (stub.Predict, filtered, f"{NAMES} outputs"),
        (stub.Predict, repeated, f"{STRINGS} strings"),
        (stub.Classify, classification, f"{STRINGS} strings or examples"),
        (
            stub.MultiInference,
            inference_pb2.MultiInferenceRequest(tasks=[{}] * many),
            "10000 tasks",
        ),
        (stub.GetModelMetadata, metadata, f"{NAMES} fields"),
        (infer, {"outputs": [{}] * many}, f"{NAMES} outputs"),
        (infer, {"parameters": {str(n): {} for n in range(many)}}, f"{NAMES} parameters"),
        (infer, {"inputs": [strings]}, f"{STRINGS} strings"),
    ):
        assert f"more than {reason}" in method.future(message, PATIENCE).details()
    body = {"inputs": [], "outputs": [{"name": "y"}] * many}
    assert f"more than {NAMES} outputs" in server.post(body, "/v2/models/default/infer")[1]["error"]


def nested_messages():
    predict = request("s", text=[b"ab", b"", "東".encode()] * 20, x=[1.5] * 40, n=[-1])
    predict.inputs[""].int64_val.extend(range(200))
    example = {"features": {"feature": {"x": {"float_list": {"value": [1.0] * 9}}, "y": {}}}}
    examples = {"example_list_with_context": {"examples": [example] * 5, "context": example}}
    tasks = [{"model_spec": {"name": "a", "version": {"value": 300}}}] * 3
    tensor = {"name": "x" * 40, "shape": [2], "parameters": {"a": {"double_param": 0.5}}}
    return [
        predict,
        inference_pb2.MultiInferenceRequest(tasks=tasks, input=examples),
        kserve_pb2.ModelInferRequest(inputs=[tensor] * 2, raw_input_contents=[b"a" * 99, b""]),
    ]


@pytest.mark.parametrize("piece", [1, 7, 50, 400])
@pytest.mark.parametrize("message", nested_messages(), ids=lambda each: type(each).__name__)
def test_a_message_parsed_in_pieces_is_the_one_parsed_whole(monkeypatch, message, piece):
    monkeypatch.setattr(large_messages, "_PIECE_BYTES", piece)
    kind = type(message)
    # The second copy replaces the entries of maps, and extends the lists.
    content = message.SerializeToString() * 2
    for cut in (content[:size] for size in (*range(0, len(content), 7), len(content))):
        try:
            whole = kind.FromString(cut)
        except DecodeError:
            with pytest.raises(DecodeError):
                large_messages.parse(kind, cut, Limits())
        else:
            assert large_messages.parse(kind, cut, Limits()) == whole


def test_probes_are_answered_while_a_large_message_is_parsed(server, monkeypatch):
    real, probes = large_messages.parse, []

    def after_a_probe(*arguments):
        probes.append(server.is_ready())
        return real(*arguments)

    monkeypatch.setattr(large_messages, "parse", after_a_probe)
    texts = [b"%0100d" % number for number in range(20_000)]
    assert (
        server.stub.Predict(request("string", x=texts), PATIENCE).outputs["y"].string_val == texts
    )
    (flood := request()).output_filter.extend(["ab"] * 400_000)
    assert f"more than {STRINGS} strings" in server.stub.Predict.future(flood, PATIENCE).details()
    assert probes == [True, True]
