"""t5-small, Flan-T5 small and whisper-tiny from the hub (Apache-2.0), against transformers."""

import json

import jiwer
import pytest

from predictor.checkpoints import scores
from predictor.models.hugging_face import hub
from tests.language.spoken import speak
from tests.language.support import client_of, in_transformers
from tests.processes import decoder
from tests.runner.serve.servers import serving_process

pytestmark = pytest.mark.language

PREFIX = "translate English to German: "
NEWS = [
    ("The house is wonderful.", "Das Haus ist wunderbar."),
    ("Prices rose by 3.5% in May, didn't they?", "Die Preise stiegen im Mai um 3,5 %, oder?"),
    ("She said:  “We leave for Zürich tomorrow”.", "Sie sagte: „Wir fahren morgen nach Zürich“."),
    ("Thank you.", "Danke."),
    (
        "After a long debate, the council decided to build a new bridge over the river next year.",
        "Nach langer Debatte beschloss der Rat, nächstes Jahr eine neue Brücke zu bauen.",
    ),
]
STORY = """The morning train left the station ten minutes late. Most of the people on board were
going to work in the city. A young woman by the window was reading a book on the history of music.
Outside, the fields were covered with snow, and the sun was coming up. At the next stop an old
man got on with a small brown dog. He sat down, opened his newspaper, and soon fell asleep. Nobody
said a word until the train reached the river. Then the children in the last car began to sing."""


@pytest.mark.parametrize(
    ("name", "beams"), [("google-t5/t5-small", 4), ("google/flan-t5-small", 1)]
)
def test_a_file_of_news_gets_transformers_translations_and_losses(name, beams, tmp_path):
    folder, rows = hub.fetch(name), [(PREFIX + source, target) for source, target in NEWS]
    asked = json.dumps(rows), json.dumps({"num_beams": beams, "max_new_tokens": 256})
    answers, losses = json.loads(in_transformers("text", folder, *asked, script="case_seq2seq"))
    for side, language in enumerate(("en", "de")):
        (tmp_path / f"news.{language}").write_text("".join(f"{row[side]}\n" for row in NEWS))
    done = decoder(
        *(f"--ckpt_dir={folder}", f"--output_dir={tmp_path}", "--once", "--batch_size=8"),
        *(f"--examples={tmp_path}/news.en", f"--references={tmp_path}/news.de"),
        *("--metrics=bleu,loss", f"--source_prefix={PREFIX}", f"--num_beams={beams}"),
    )
    assert done.returncode == 0, done.stderr
    directory = tmp_path / "decoder_dev"
    score = scores.parse_record((directory / scores.record_file(1)).read_text())
    outputs = [output for _, output in scores.read_outputs(str(directory / score.outputs))]
    assert [each["answer"] for each in outputs] == [each["text"].strip() for each in answers]
    assert [e["loss"] for e in outputs] == pytest.approx([e["loss"] for e in losses], abs=2e-4)
    assert score.metrics["bleu"] > 10


def test_whisper_gives_the_openai_package_transformers_transcripts(tmp_path):
    name, sentence = "openai/whisper-tiny", "The morning train left the station ten minutes late."
    at_another_rate = speak(sentence, tmp_path / "short.wav")
    speak(" ".join(STORY.split()), tmp_path / "long.wav")
    speak("Guten Morgen. Das Wetter ist heute sehr gut.", tmp_path / "german.wav", "de")
    cases = [
        {"audio": f"{tmp_path}/{file}.wav", "target": sentence, **asked}
        for file, asked in (
            ("short", {"task": "transcribe"}),
            ("long", {"task": "transcribe"}),
            ("german", {"task": "translate"}),
        )
    ]
    right = in_transformers("speech", hub.fetch(name), json.dumps(cases), script="case_seq2seq")
    short, long, german = json.loads(right)
    with serving_process("--hub_model", name, "--batch_size=4") as server:
        audio = client_of(server, _strict_response_validation=True).audio
        for path in (tmp_path / "short.wav", at_another_rate):
            assert audio.transcriptions.create(model=name, file=path).text == short["text"]
        asked = {"model": name, "response_format": "verbose_json"}
        found = audio.transcriptions.create(**asked, file=tmp_path / "long.wav")
        translated = audio.translations.create(model=name, file=tmp_path / "german.wav")
    assert (found.text, found.language, translated.text) == (
        long["text"],
        "english",
        german["text"],
    )
    assert found.duration > 30 and jiwer.wer(" ".join(STORY.split()), found.text) < 0.3
    assert [each.start for each in found.segments] == pytest.approx([s for s, _ in long["spans"]])
