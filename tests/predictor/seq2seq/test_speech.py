"""Whisper gives transformers' transcripts and losses, from recordings in the usual formats."""

import io

import av
import numpy as np
import pytest

from heartbeat.errors import BadInputError
from predictor.audio.decoding import samples_of
from predictor.seq2seq import languages
from predictor.seq2seq.answers import Seq2SeqRequest, recording_of
from tests.predictor.seq2seq.support import completed, configured, loss_of, made, model_at, running


def request_for(case, root, tokenizer):
    recording = recording_of(
        samples_of((root / case["audio"]).read_bytes(), 100),
        tokenizer.speech,
        **{name: case[name] for name in ("language", "task") if name in case},
        has_timestamps=case.get("return_timestamps", False),
        context=tokenizer.context(case.get("prompt", "")),
    )
    target = tokenizer.target(case["target"], case.get("language", "")) if "loss" in case else ()
    return Seq2SeqRequest((), target=target, recording=recording)


def test_transcripts_segments_and_losses_are_transformers(tmp_path):
    root, answers = made()
    *cases, with_beams = answers["whisper"]
    with running(root / "whisper") as generator:
        found = completed(generator, [request_for(c, root, generator.tokenizer) for c in cases])
        generator.restore(str(configured(root / "whisper", tmp_path / "model", num_beams=4)))
        found += completed(generator, [request_for(with_beams, root, generator.tokenizer)])
    for case, completion in zip(answers["whisper"], found, strict=True):
        assert completion.text == case["text"], case
        if "loss" in case:
            assert loss_of(completion) == pytest.approx(case["loss"], abs=2e-4)
        if "loss" not in case or "return_timestamps" in case:
            spans = [[each.start, each.end] for each in completion.transcript.segments]
            np.testing.assert_allclose(spans, case["spans"])


def test_languages_have_transformers_names():
    assert made()[1]["languages"] == languages.CODES


def test_a_language_that_the_model_lacks_is_refused():
    with pytest.raises(BadInputError, match="language is 'fr', and the model knows 'de', 'en'"):
        model_at(made()[0] / "whisper", language="French").tokenizer_at(None)


def tone(rate, seconds=1.0):
    return np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate).astype(np.float32)


def encoded(channels, rate, container, codec):
    layout, content = "stereo" if len(channels) == 2 else "mono", io.BytesIO()
    with av.open(content, "w", format=container) as file:
        stream = file.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.array(channels), "fltp", layout)
        frame.sample_rate = rate
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return content.getvalue()


@pytest.mark.parametrize(
    ("rate", "container", "codec"),
    [
        (8000, "wav", "pcm_mulaw"),
        (44100, "wav", "pcm_s24le"),
        (22050, "flac", "flac"),
        (44100, "mp3", "libmp3lame"),
        (48000, "ogg", "libopus"),
        (48000, "webm", "libopus"),
        (32000, "mp4", "aac"),
    ],
)
def test_any_format_and_rate_gives_the_mean_of_the_channels(rate, container, codec):
    samples = samples_of(encoded([0.6 * tone(rate), 0.2 * tone(rate)], rate, container, codec), 5)
    assert len(samples) == pytest.approx(16000, rel=0.1)
    spectrum = np.abs(np.fft.rfft(samples[4000:12000])) / 4000
    assert (2 * spectrum.argmax(), spectrum.max()) == (440, pytest.approx(0.4, rel=0.1))


def test_what_is_no_recording_or_is_too_long_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(whole := encoded([tone(8000)], 8000, "wav", "pcm_s16le"))
    for content, message in (
        (b"", "cannot be read"),
        (b"no sound at all" * 100, "cannot be read"),
        (b"ffconcat version 1.0\nfile other.wav\n", "cannot be read"),
        (whole[: whole.index(b"data") + 8], "is empty"),
        (encoded([tone(8000) * np.nan], 8000, "wav", "pcm_f32le"), "not numbers"),
        (encoded([tone(8000, 60) * 0], 8000, "flac", "flac"), "lasts over 5 seconds"),
    ):
        with pytest.raises(BadInputError, match=message):
            samples_of(content, 5)
