"""A host reads its share of a checkpoint's bytes, and its chips get what they would from all."""

import math

import numpy as np
import pytest

from heartbeat.errors import BadCheckpointError
from predictor.distributed import shares
from predictor.distributed.shares import Share
from predictor.generation.placement import quantised
from predictor.layers.module import Parameter, Split
from tests.language import adapters
from tests.language.support import edited, folder, made, model_at
from tests.language.test_orbax import opened

DECODERS = "gemma3_text", "phi3", "mixtral", "qwen3_moe"


def bytes_read():
    with open("/proc/thread-self/io") as counts:
        return int(counts.readline().split()[1])


def on_chips(parameter, weight, share):
    arranged = parameter.arranged(weight, share.chips)
    if (axis := parameter.split_axis(share.chips)) is None:
        return arranged
    parts = np.split(arranged, share.chips, axis)
    return np.concatenate([parts[chip] for chip in share.own_chips], axis)


def read(model, path, share, greatest=None):
    tensors = shares.portable(model.locate(str(path)))
    return share.read(model.architecture.all_parameters, tensors, "it", greatest)


def assert_is_its_part(path, share, model=None):
    """It returns the bytes that were read, and the bytes that the host's chips hold."""
    model = model or model_at(path)
    parameters, whole = model.architecture.all_parameters, dict(model.weights_at(str(path)))
    weights, before = read(model, path, share), bytes_read()
    found, count = dict(weights), bytes_read() - before
    held = 0
    for name, each in parameters.items():
        ours, right = (on_chips(each, weights[name], share) for weights in (found, whole))
        np.testing.assert_array_equal(ours, right, name)
        own = share.of(each)
        held += whole[name].nbytes * (own.is_needed.mean() if own else 1)
    return count, held


@pytest.mark.parametrize("share", [Share(4, [1]), Share(8, [0, 5]), Share(3, [2])], ids=str)
@pytest.mark.parametrize("family", ["llama3", "llama_with_biases", "qwen3", "gpt2", *DECODERS])
def test_a_host_reads_the_bytes_that_its_chips_hold(family, share):
    path = made("decoders", "case_decoders")[0] / family if family in DECODERS else folder(family)
    count, held = assert_is_its_part(path, share)
    # The reading of the count is itself counted.
    assert held <= count < held + 200


@pytest.mark.parametrize("name", ["patterns", "dora", "embeddings"])
def test_an_adapter_is_merged_into_a_hosts_part(tmp_path, name):
    assert_is_its_part(adapters.with_settings(name, tmp_path / "adapter"), Share(2, [1]))


@pytest.mark.parametrize("case", ["maxtext", "gemma"])
def test_a_host_gets_its_part_of_an_orbax_step(case):
    model, step = opened(case)
    assert shares.fingerprint(model.locate(step))
    assert_is_its_part(step, Share(2, [1]), model)


def test_a_row_in_int8_has_the_scale_of_its_largest_value_on_any_host():
    path, hosts = folder("llama3"), [Share(2, [0]), Share(2, [1])]
    model, told = model_at(path), [[], []]
    for share, own in zip(hosts, told, strict=True):
        list(read(model, path, share, lambda largest, own=own: own.append(largest) or largest))
    whole = dict(model.weights_at(str(path)))
    for share in hosts:
        maxima = map(np.maximum, *told)
        for name, weight in read(model, path, share, lambda _, maxima=maxima: next(maxima)):
            if (parameter := model.architecture.all_parameters[name]).is_matrix:
                ours, right = quantised("", weight), quantised("", whole[name])
                np.testing.assert_array_equal(ours["_scale"], right["_scale"])
                parts = (on_chips(parameter, each[""], share) for each in (ours, right))
                np.testing.assert_array_equal(*parts)


def test_a_weight_whose_values_are_computed_is_still_right():
    tensor = model_at(path := folder("qwen3")).locate(str(path))["model.embed_tokens.weight"]
    parameter = Parameter(tensor.shape, True, Split(0, tensor.shape[0]))
    parameter = parameter.made_of({"stored": tensor.shape}, lambda values: values / 3)
    ((_, weight),) = (share := Share(2, [1])).read({"w": parameter}, {"stored": tensor}, "it")
    right = on_chips(parameter, tensor.read() / 3, share)
    np.testing.assert_array_equal(on_chips(parameter, weight, share), right)


def test_only_the_host_that_holds_a_nan_reports_it(tmp_path):
    def spoil(tensors):
        tensors["model.layers.0.mlp.down_proj.weight"][3, -1] = math.nan

    model = model_at(path := edited(folder("qwen3"), tmp_path / "model", spoil))
    list(read(model, path, Share(2, [0])))
    with pytest.raises(BadCheckpointError, match=r"it holds NaN in 0/mlp\.down_proj"):
        list(read(model, path, Share(2, [1])))


def test_a_fingerprint_tells_other_weights_and_absent_ones(tmp_path):
    def halve(tensors):
        tensors["model.layers.0.mlp.down_proj.weight"] /= 2

    paths = [edited(folder("qwen3"), tmp_path / str(n), e) for n, e in enumerate([len, len, halve])]
    tensors = [model_at(path).locate(str(path)) for path in paths]
    first, same, other = map(shares.fingerprint, tensors)
    assert first == same != other
    (paths[0] / "model.safetensors").unlink()
    assert shares.fingerprint(tensors[0]) is None
