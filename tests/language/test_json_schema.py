"""--json_schema, in `generate` and in scoring."""

import json
import shutil

import pytest

from heartbeat.errors import BadInputError
from predictor.checkpoints import scores
from predictor.generation.requests import Request, Sampling
from predictor.generation.settings import LanguageSettings
from predictor.text.structured import after_reasoning, read_grammar
from runner.decode.job import decode
from runner.decode.settings import DecodeSettings, ExamplesSettings
from runner.generate.settings import ContinuationSettings
from tests.language.support import SMALL, checkpoint, edited, made, model_at, running
from tests.processes import decoder

SCHEMA = {
    "type": "object",
    "properties": {"said": {"enum": ["sea", "sky"]}},
    "required": ["said"],
    "additionalProperties": False,
}
VALID = {"said": "sea"}, {"said": "sky"}


@pytest.fixture
def schema(tmp_path):
    (path := tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    return str(path)


@pytest.fixture(scope="module")
def engine():
    with running(checkpoint(80)) as engine:
        yield engine


def test_generate_keeps_to_it(schema):
    flags = f"--json_schema={schema}", "--chat", "--input=-", "--output_format=jsonl"
    done = decoder("generate", f"--ckpt_dir={checkpoint(80)}", *SMALL, *flags, input="a\nb\n")
    found = [json.loads(json.loads(row)["continuation"]) for row in done.stdout.splitlines()]
    assert len(found) == 2 and all(each in VALID for each in found), done.stderr


def test_a_job_without_one_is_described_as_the_release_did_so_that_it_resumes():
    described = ContinuationSettings(max_tokens=3).described
    assert list(described) == ["chat", "max_tokens", "sampling", "stop"]
    assert "min_p" not in described["sampling"]
    assert (
        ContinuationSettings(grammar="a").described != ContinuationSettings(grammar="b").described
    )


def test_scores_keep_to_it_and_are_not_mixed_with_those_of_another(engine, tmp_path, schema):
    def score(path):
        examples = ExamplesSettings(
            files=[str(made("fine_tune")[0] / "dev.jsonl")],
            batch_size=4,
            language=LanguageSettings(cache_mib=1),
            json_schema=path,
        )
        decode(DecodeSettings(ckpt_dir=str(run), examples=examples, once=True))

    (run := tmp_path / "run").mkdir()
    edited(checkpoint(80), run / "checkpoint-80")
    score(schema)
    record = scores.parse_record((run / "decoder_dev" / scores.record_file(80)).read_text())
    outputs = list(scores.read_outputs(str(run / "decoder_dev" / record.outputs)))
    assert outputs and all(json.loads(output["answer"]) in VALID for _, output in outputs)
    score(str(shutil.copy(schema, tmp_path / "moved.json")))
    (tmp_path / "other.json").write_text('{"type": "integer"}')
    for other in (str(tmp_path / "other.json"), ""):
        with pytest.raises(BadInputError, match="json_schema"):
            score(other)


def test_it_applies_after_the_reasoning_that_a_template_opens(engine, tmp_path, schema):
    folder = edited(checkpoint(80), tmp_path / "thinker")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}<think>{# </think> #}")
    tokenizer = model_at(folder).tokenizer_at(str(folder))
    prompt = tokenizer.from_messages([{"role": "user", "content": "sea"}])
    grammar = after_reasoning(read_grammar(schema), prompt, tokenizer)
    how = Sampling(logit_bias={tokenizer.encode("a")[0]: 100})
    assert engine.complete(Request(prompt.ids, 3, how, grammar=grammar))[0].text == "aaa"


@pytest.mark.parametrize(
    "content, cause",
    [("{", "is not JSON"), ("[]", "must be a JSON object"), ('{"uniqueItems": true}', "uniqueI")],
)
def test_a_bad_file_is_named(tmp_path, content, cause):
    (path := tmp_path / "bad.json").write_text(content)
    with pytest.raises(BadInputError, match=f"bad.json.*{cause}"):
        read_grammar(str(path))
