"""KServe's v2 protocol, through NVIDIA's own client."""

import contextlib
import json
import urllib.parse

import numpy as np
import pytest
from grpc import StatusCode

from runner.serve.schemas import kserve_pb2
from tests.processes import PATIENCE, get
from tests.runner.serve.servers import serving

INFER = "/v2/models/default/infer"
KINDS = "bool float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def server(rich_base):
    with serving(f"--model_base_path={rich_base}") as client:
        yield client


@pytest.fixture(scope="module", params=["http", "grpc"])
def triton(request, server):
    """The client's module, and a client. `make test` installs it."""
    module = pytest.importorskip(f"tritonclient.{request.param}")
    address = (
        urllib.parse.urlsplit(server.url).netloc if request.param == "http" else server.address
    )
    with contextlib.closing(module.InferenceServerClient(address)) as client:
        yield module, client


def inputs(module, binary=True, **arrays):
    from tritonclient.utils import np_to_triton_dtype

    found = []
    for name, value in arrays.items():
        found.append(module.InferInput(name, list(value.shape), np_to_triton_dtype(value.dtype)))
        found[-1].set_data_from_numpy(value, **{} if binary else {"binary_data": False})
    return found


def as_dict(reply):
    from google.protobuf.json_format import MessageToDict

    return reply if isinstance(reply, dict) else MessageToDict(reply)


def test_health_and_metadata(triton):
    _, client = triton
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("default") and client.is_model_ready("default", "3")
    assert not client.is_model_ready("default", "4") and not client.is_model_ready("other")
    assert as_dict(client.get_server_metadata())["extensions"] == ["binary_tensor_data"]
    model = as_dict(client.get_model_metadata("default"))
    (feed,) = model["inputs"]
    assert (model["versions"], feed["name"], feed["datatype"]) == (["3"], "x", "FP32")
    assert list(map(int, feed["shape"])) == [-1]


def test_an_inference_names_its_version_and_its_request(triton):
    module, client = triton
    result = client.infer("default", inputs(module, x=np.float32([1, 2])), "latest", request_id="é")
    assert result.as_numpy("y").tolist() == [3, 6]
    reply = as_dict(result.get_response())
    assert reply["id"] == "é" and reply.get("model_version", reply.get("modelVersion")) == "3"


@pytest.mark.parametrize("kind", [*KINDS, "string"])
def test_every_type_comes_back_whole(triton, kind):
    module, client = triton
    if kind == "string":
        value = np.array([[b"", b"\xff\0"], ["é".encode(), b"a" * 200_000]], object)
    else:
        value = np.array([[0, 1], [np.iinfo(kind).max if "int" in kind else 1, 0]], kind)
    result = client.infer("default", inputs(module, x=value), parameters={"signature_name": kind})
    np.testing.assert_array_equal(result.as_numpy("y"), value, strict=True)


def test_only_the_outputs_asked_for_come_back(triton):
    module, client = triton
    feeds = inputs(module, a=np.float32([3]), b=np.float32([1]))
    wanted = [module.InferRequestedOutput("less")]
    result = client.infer("default", feeds, outputs=wanted, parameters={"signature_name": "pair"})
    assert result.as_numpy("less").tolist() == [2] and result.as_numpy("sum") is None


def test_refusals_say_why(triton):
    from tritonclient.utils import InferenceServerException

    module, client = triton
    good = inputs(module, x=np.float32([1]))
    for name, feeds, wanted, message in [
        ("other", good, None, "unknown model 'other'"),
        ("default", inputs(module, x=np.float64([1])), None, "but was sent as FP64"),
        ("default", inputs(module, z=np.float32([1])), None, "missing feed 'x'"),
        ("default", good * 2, None, "is given twice"),
        ("default", good, [module.InferRequestedOutput("z")], "unknown output 'z'"),
        ("default", good, [module.InferRequestedOutput("y", class_count=2)], "'classification'"),
    ]:
        with pytest.raises(InferenceServerException, match=message):
            client.infer(name, feeds, outputs=wanted)


@pytest.mark.parametrize("packing", [None, "gzip", "deflate"])
def test_json_and_binary_tensors_mix_in_one_http_body(server, packing):
    http = pytest.importorskip("tritonclient.http")
    feeds = [*inputs(http, False, a=np.float32([3, 4])), *inputs(http, b=np.float32([1, 1]))]
    wanted = [http.InferRequestedOutput("sum", False), http.InferRequestedOutput("less")]
    options = {"parameters": {"signature_name": "pair"}, "request_compression_algorithm": packing}
    with http.InferenceServerClient(urllib.parse.urlsplit(server.url).netloc) as client:
        result = client.infer("default", feeds, outputs=wanted, **options)
    assert result.get_output("sum")["data"] == [4, 5] and result.as_numpy("less").tolist() == [2, 3]


def tensor(**changes):
    return {"inputs": [{"name": "x", "datatype": "FP32", "shape": [2], "data": [1, 2], **changes}]}


def test_plain_json_may_be_flat_or_nested(server):
    body = {**tensor(shape=[1, 2], data=[[1, 0.5]], datatype="BF16")}
    reply = server.post({**body, "parameters": {"signature_name": "bfloat16"}}, INFER)[1]
    assert reply["outputs"] == [
        {"name": "y", "datatype": "BF16", "shape": [1, 2], "data": [1, 0.5]}
    ]
    assert server.post(tensor(), INFER)[1]["outputs"][0]["data"] == [3, 6]


@pytest.mark.parametrize(
    "body, tail, message",
    [
        ([], b"", "an object with 'inputs'"),
        ({"inputs": {}}, b"", "'inputs' must be a list"),
        (tensor(shape=[3]), b"", "has 2 values, but its shape needs 3"),
        (tensor(shape=[-1]), b"", "fully known shape"),
        (tensor(shape=[1.0]), b"", "must hold integers"),
        (tensor(shape=[0, 2**62]), b"", "--max_tensor_elements"),
        (tensor(datatype="fp32"), b"", "use one of: BOOL"),
        (tensor(data=["1", "2"]), b"", "but holds a string"),
        (tensor(datatype="INT8", data=[1, 200]), b"", "beyond the range of int8"),
        (tensor(parameters={"binary_data_size": 8}), b"1234", "has 4 bytes, but its shape needs 8"),
        (
            tensor(datatype="BYTES", parameters={"binary_data_size": 5}),
            b"\xff\0\0\0a",
            "not 2 strings",
        ),
        (tensor(), b"1", "1 bytes that no input claims"),
        (tensor(parameters={"shared_memory_region": "a"}), b"", "is not offered"),
    ],
)
def test_a_bad_http_body_gets_a_400_that_says_why(server, body, tail, message):
    text = json.dumps(body).encode()
    status, reply, _ = server.post(
        text + tail, INFER, {"Inference-Header-Content-Length": len(text)}
    )
    assert status == 400 and message in reply["error"]


def test_grpc_reads_typed_contents_too(server):
    module = pytest.importorskip("tritonclient.grpc")
    stub = module.service_pb2_grpc.GRPCInferenceServiceStub(server.channel)

    def infer(datatype, signature, **contents):
        asked = module.service_pb2.ModelInferRequest(model_name="default")
        asked.parameters["signature_name"].string_param = signature
        asked.parameters["sequence_id"].int64_param = 0
        asked.inputs.add(name="x", datatype=datatype, shape=[2], contents=contents)
        return stub.ModelInfer.future(asked, PATIENCE)

    (raw,) = infer("FP32", "", fp32_contents=[1, 2]).result().raw_output_contents
    assert np.frombuffer(raw, "f").tolist() == [3, 6]
    assert infer("INT8", "int8", int_contents=[-1, 2]).result().raw_output_contents == [b"\xff\2"]
    for call in (
        infer("INT8", "int8", int_contents=[1, 200]),
        infer("FP32", "", int_contents=[1, 2]),
    ):
        assert call.code() == StatusCode.INVALID_ARGUMENT


def test_our_messages_have_the_fields_of_tritons():
    theirs = pytest.importorskip("tritonclient.grpc").service_pb2

    def compare(ours, other):
        for field in ours.fields:
            same = other.fields_by_name[field.name]
            assert (field.number, field.type) == (same.number, same.type)
            if field.message_type:
                compare(field.message_type, same.message_type)

    names = [name for name in dir(kserve_pb2) if name.endswith(("Request", "Response"))]
    assert len(names) == 12
    for name in names:
        compare(getattr(kserve_pb2, name).DESCRIPTOR, getattr(theirs, name).DESCRIPTOR)


def test_only_the_servers_health_is_open_without_the_token(rich_base, monkeypatch):
    monkeypatch.setenv("DECODER_TOKEN", "sesame")
    with serving(f"--model_base_path={rich_base}") as server:
        assert [get(f"{server.url}/v2/health/{each}")[0] for each in ("live", "ready")] == [200] * 2
        for path in ("/v2", "/v2/models/default", "/v2/models/default/ready", "/v2/none"):
            assert get(server.url + path)[0] == 401
        assert server.post(tensor(), INFER)[0] == 401
        assert server.post(tensor(), INFER, {"Authorization": "Bearer sesame"})[0] == 200
        for method, code in (("ServerReady", "OK"), ("ModelInfer", "UNAUTHENTICATED")):
            call = server.channel.unary_unary(f"/inference.GRPCInferenceService/{method}")
            assert call.future(b"", PATIENCE).code().name == code
