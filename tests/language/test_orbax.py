"""Orbax steps of MaxText, Tunix and Flax's Gemma are the models that they were made from."""

import functools
import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest

from heartbeat import resources
from heartbeat.errors import BadCheckpointError, BadInputError
from predictor import files
from predictor.checkpoints.layouts.orbax_arrays import StoredArray
from predictor.distributed import shares
from predictor.models import orbax
from predictor.models.orbax import tunix
from tests import runs
from tests.language.support import SMALL, client_of, edited, in_transformers, made, model_at
from tests.processes import decoder
from tests.runner.decode.support import qualities
from tests.runner.serve.servers import serving

STEPS = {
    "maxtext": "checkpoints/1",
    "maxtext_experts": "1",
    "maxtext_unscanned": "1",
    "gemma": ".",
    "gemma_stacked": ".",
}


@functools.cache
def cases():
    sources = made("families")[0], made("decoders", "case_decoders")[0], made("fine_tune")[0]
    name = "-".join(["orbax", *(each.name[-4:] for each in sources)])
    return runs.cached(
        name, "case_orbax", lambda path: in_transformers(path, *sources, script="case_orbax")
    )


def opened(case, run=None, base=None):
    """The model, and the path of its step."""
    run = run or cases() / case / "run"
    model = model_at(run, base_model=str(base or cases() / case / "base"))
    return model, str(run / STEPS[case])


def require_its_bases_weights(case, weights):
    base = str(cases() / case / "base")
    right, found = dict(model_at(base).weights_at(base)), dict(weights)
    assert found.keys() == right.keys()
    for name in right:
        np.testing.assert_allclose(found[name], right[name].astype("f"), rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("case", STEPS)
def test_a_tree_gives_the_weights_of_its_model(case):
    model, step = opened(case)
    require_its_bases_weights(case, model.weights_at(step))


@pytest.mark.parametrize("path", ["checkpoints", "checkpoints/1", "checkpoints/1/items"])
def test_any_folder_by_which_maxtext_names_a_step_leads_to_it(path):
    run = cases() / "maxtext" / "run"
    assert opened("maxtext", run / path)[0].folder == str(run / "checkpoints" / "1")


@pytest.mark.parametrize("case", ["maxtext", "maxtext_unscanned", "gemma"])
def test_a_part_of_a_tensor_can_be_read_and_other_hosts_can_be_told_where(case):
    model, step = opened(case)
    tensors = model.locate(step)
    assert shares.portable(tensors)
    for name, tensor in tensors.items():
        if ".1." not in name:
            for index in (np.s_[13:21,], np.s_[:, 17:22], np.s_[-1])[:: 3 - len(tensor.shape)]:
                np.testing.assert_array_equal(tensor.read(index), tensor.read()[index], name)


@pytest.mark.parametrize("free, layers_at_once", [(2**40, 2), (1, 1)])
def test_a_stack_is_decoded_once_if_memory_allows_and_no_optimizer_is_read(
    monkeypatch, free, layers_at_once
):
    boxes, read = [], StoredArray.read

    def noted(array, box, *rest):
        boxes.append((array.name, box))
        return read(array, box, *rest)

    monkeypatch.setattr(StoredArray, "read", noted)
    monkeypatch.setattr(resources, "free_memory", lambda: free)
    model, step = opened("maxtext_experts")
    require_its_bases_weights("maxtext_experts", model.weights_at(step))
    layers = [len(box[1]) for name, box in boxes if name.endswith("moe_block.wi_0")]
    assert layers == [layers_at_once] * (2 // layers_at_once)
    assert all(name.startswith("params.") for name, _ in boxes)


@pytest.mark.parametrize(
    "case, lost, is_old",
    [
        ("maxtext_unscanned", "1/items/params.*.layers_1.moe_block.wo/1.0.0", False),
        ("maxtext_unscanned", "1/items/params.*.layers_1.moe_block.wo/1.0.0", True),
        ("maxtext_experts", "1/items/params.*decoder_norm.scale/c/1", False),
        ("maxtext", "checkpoints/1/items/ocdbt.process_0/d/*", False),
    ],
)
def test_a_missing_chunk_is_damage(tmp_path, case, lost, is_old):
    run = shutil.copytree(cases() / case / "run", tmp_path / "run")
    model, step = opened(case, run)
    assert [path.unlink() for path in run.glob(lost)]
    if is_old:
        metadata = json.loads((path := run / "1" / "items" / "_METADATA").read_text())
        del metadata["store_array_data_equal_to_fill_value"]
        path.write_text(json.dumps(metadata))
    with pytest.raises(BadCheckpointError, match=r"1 is damaged: params\.params\."):
        list(model.weights_at(step))


@pytest.mark.parametrize(
    "run, base, message",
    [
        ("unknown", "maxtext", r"not a language model of MaxText.*'params/Dense_0/kernel'"),
        ("lora", "tunix", "LoRA factors such as .*kernel_lora_a.* lack the alpha"),
        ("tunix/run", None, "pass --base_model"),
        ("maxtext/run", "maxtext_experts", "does not go with .*--base_model: it lacks"),
    ],
)
def test_what_cannot_be_run_is_named(run, base, message):
    with pytest.raises(BadInputError, match=message):
        model_at(cases() / run, base_model=str(cases() / base / "base") if base else "")


def test_a_base_that_does_not_turn_as_tunixs_llama_does_is_warned_of(tmp_path, caplog):
    for theta in (1e6, 5e5):
        tunix._warn_of_the_rotation.cache_clear()
        base = edited(
            cases() / "tunix" / "base", tmp_path / str(theta), rope_parameters={"rope_theta": theta}
        )
        model_at(cases() / "tunix" / "run", base_model=str(base))
        assert ("rope_theta of 1,000,000" in caplog.text) == (theta != 1e6)


def test_a_stack_of_another_depth_is_refused(tmp_path):
    base = edited(cases() / "maxtext" / "base", tmp_path / "base", num_hidden_layers=1)
    with pytest.raises(BadInputError, match="not that of a model of 1 layers"):
        opened("maxtext", base=base)


def test_a_base_needs_no_weights_and_may_be_a_gemma_that_reads_images(tmp_path):
    text = json.loads((cases() / "gemma" / "base" / "config.json").read_text())
    config = {
        "model_type": "gemma3",
        "vision_config": {},
        "text_config": text | {"vocab_size": 384},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    model, step = opened("gemma", base=tmp_path)
    require_its_bases_weights("gemma", model.weights_at(step))
    assert not model.base_fingerprint


def test_the_small_files_of_a_step_in_a_bucket_are_enough_to_describe_it(monkeypatch):
    copied, place, run = [], orbax.place, cases() / "maxtext" / "run"
    right = opened("maxtext")[0].architecture
    monkeypatch.setattr(
        orbax, "place", lambda step, *rest: copied.append(step) or place(step, *rest)
    )
    monkeypatch.setattr(orbax, "_LARGEST_DESCRIPTION_BYTES", 20_000)
    monkeypatch.setattr(orbax, "files", Mock(wraps=files, in_bucket=lambda _: True))
    assert opened("maxtext")[0].architecture == right
    assert len(copied[0].stamps) < len(files.stamps_under(str(run / "checkpoints" / "1")))


def test_a_step_is_served_with_the_tokenizer_and_template_of_the_base(tmp_path):
    (path, right), base = made("fine_tune"), f"--base_model={cases()}/tunix/base"
    run = shutil.copytree(cases() / "tunix" / "run", tmp_path / "run")
    chat = json.loads((path / "dev.jsonl").read_text().splitlines()[0])["messages"]
    with serving(f"--ckpt_dir={run}", base, "--follow=160", *SMALL) as server:
        client = client_of(server)
        reply = client.chat.completions.create(
            model=client.models.list().data[0].id, messages=chat, max_tokens=24, temperature=0
        )
    assert reply.choices[0].message.content == right["160"]["answers"][0]


@pytest.mark.slow
def test_a_run_is_scored_continued_averaged_and_sized(tmp_path):
    (path, right), base = made("fine_tune"), f"--base_model={cases()}/tunix/base"
    run = shutil.copytree(cases() / "tunix" / "run", tmp_path / "run")
    flags = f"--examples={path}/dev.jsonl", "--metrics=loss", "--keep_best=1", "--best_metric=loss"
    done = decoder(f"--ckpt_dir={run}", base, *flags, "--once", *SMALL)
    assert done.returncode == 0, done.stderr
    losses = {step: each["loss"] for step, each in qualities(run).items()}
    steps = {0: "80", 160: "160", 240: "240"}
    assert losses == pytest.approx({k: right[v]["loss"] for k, v in steps.items()}, rel=2e-3)

    chat = json.loads((path / "dev.jsonl").read_text().splitlines()[0])["messages"]
    flags = "--input=-", "--chat", "--max_tokens=24", "--output_format=jsonl"
    done = decoder("generate", f"--ckpt_dir={run}", base, *flags, *SMALL, input=chat[0]["content"])
    assert json.loads(done.stdout)["continuation"] == right["240"]["answers"][0], done.stderr

    done = decoder(
        "average", f"--ckpt_dir={run}", "--steps=last:2", f"--output_dir={tmp_path}/mean"
    )
    assert done.returncode == 0, done.stderr
    model = model_at(tmp_path / "mean", base_model=f"{cases()}/tunix/base")
    mean, *both = (
        dict(model.weights_at(f"{tmp_path}/{n}")) for n in ("mean/240", "run/160", "run/240")
    )
    for name in mean:
        np.testing.assert_allclose(mean[name], (both[0][name] + both[1][name]) / 2, atol=1e-6)

    done = decoder("preflight", f"--ckpt_dir={run}", base, "--tpu_topology=v5e-1", "--json")
    assert json.loads(done.stdout)["weight_bytes"] == model.architecture.weight_bytes("float32")
