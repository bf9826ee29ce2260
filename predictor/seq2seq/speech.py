"""Whisper's way from a recording to text: its first tokens, its timestamps and its windows.

A recording that is longer than the encoder's window is read a window at a time. Each begins where
the last whole segment of the one before ended, as in transformers' sequential long-form decoding.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from heartbeat.errors import BadInputError, excerpt, listed
from predictor.audio.spectrogram import FRAMES_PER_SECOND
from predictor.seq2seq import languages
from predictor.seq2seq.config import Fields, GenerationConfig, Ids
from predictor.seq2seq.search import Hypothesis, Rules, Search, Source, Step, search

FRAMES_PER_POSITION = 2
"""Timestamps count in the encoder's positions too."""


@dataclasses.dataclass(frozen=True, eq=False)
class Recording:
    """One recording, and what is asked of it. An empty field leaves the choice to the config."""

    spectrogram: np.ndarray
    seconds: float
    language: str = ""
    task: str = ""
    has_timestamps: bool = False
    """A long recording has them in any case."""
    context: Ids = ()
    """Text that is taken to come before each window."""


class Segment(NamedTuple):
    seek: int
    """The first frame of its window."""
    start: float
    end: float
    tokens: Ids
    window: Hypothesis
    no_speech: float
    """How likely it is that the window has no speech. 0 unless timestamps were asked for."""


class Transcript(NamedTuple):
    language: str
    """Its code."""
    segments: list[Segment]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpeechConfig:
    """Whisper's part of a generation config."""

    num_mel_bins: int
    window: int
    """In frames."""
    max_positions: int
    no_timestamps: int
    """The tokens after this one are the timestamps."""
    previous: int
    """The token that begins a recording's `context`."""
    languages: Mapping[str, int]
    tasks: Mapping[str, int]
    language: str
    task: str
    forced: tuple[int | None, ...]
    """What older configs put after the start token. None is a language that is to be detected."""
    has_timestamps: bool
    last_first_timestamp: int

    @classmethod
    def of(
        cls, fields: Fields, num_mel_bins: int, window: int, max_positions: int
    ) -> "SpeechConfig":
        def named_ids(name: str) -> dict[str, int]:
            given = fields.of_type(name, dict)
            ids = fields.checked_ids(name, list(given.values()))
            return {key.strip("<|>"): id_ for key, id_ in zip(given, ids, strict=True)}

        if len(no_timestamps := fields.ids("no_timestamps_token_id")) != 1:
            raise fields.wrong("no_timestamps_token_id", "an id, as in the base model's file")
        forced = fields.of_type("forced_decoder_ids", list)
        for position, pair in enumerate(forced, 1):
            if not (isinstance(pair, list) and len(pair) == 2 and pair[0] == position):
                raise fields.wrong("forced_decoder_ids", "pairs for the positions 1, 2 and so on")
            fields.checked_ids("forced_decoder_ids", [pair[1] or 0])
        config = cls(
            num_mel_bins=num_mel_bins,
            window=window,
            max_positions=max_positions,
            no_timestamps=no_timestamps[0],
            previous=(*fields.ids("prev_sot_token_id"), no_timestamps[0] - 2)[0],
            languages=named_ids("lang_to_id"),
            tasks=named_ids("task_to_id"),
            language=fields.of_type("language", str),
            task=fields.of_type("task", str),
            forced=tuple(token for _, token in forced),
            has_timestamps=bool(fields.given.get("return_timestamps")),
            last_first_timestamp=fields.count("max_initial_timestamp_index", window),
        )
        config.opening("", "")
        return config

    def opening(self, language: str, task: str) -> list[int | None]:
        """The tokens of the language and the task. Raises BadInputError if it lacks either."""
        code, task = languages.code_of(language or self.language), task or self.task
        if not self.languages:
            if code not in ("", "en") or task not in ("", "transcribe"):
                raise BadInputError("this model only transcribes English")
            return [each for each in self.forced if each not in (None, self.no_timestamps)]
        if code and code not in self.languages:
            known = listed(sorted(self.languages), 120)
            raise BadInputError(f"language is '{excerpt(code, 40)}', and the model knows {known}")
        if task and task not in self.tasks:
            raise BadInputError(
                f"task is '{excerpt(task, 40)}', not one of {listed([*self.tasks])}"
            )
        if not (code or task):
            return [each for each in self.forced if each != self.no_timestamps] or [None]
        return [self.languages.get(code), self.tasks.get(task or "transcribe")]


@dataclasses.dataclass(frozen=True)
class TimestampRules(Rules):
    """Text lies between two timestamps, and time never runs backwards."""

    speech: SpeechConfig

    prefers_timestamps = True

    def ban(self, tokens: Ids, banned: np.ndarray) -> None:
        super().ban(tokens, banned)
        zero, own = self.speech.no_timestamps + 1, tokens[len(self.prefix) :]
        banned[zero - 1] = True
        if not own:
            banned[:zero] = banned[zero + self.speech.last_first_timestamp + 1 :] = True
            return
        has_closed = own[-1] >= zero and len(own) > 1 and own[-2] < zero
        if has_closed:
            banned[: min(self.config.ends, default=zero)] = True
        elif own[-1] >= zero:
            banned[zero:] = True
        # A segment may begin at the time at which the last one ended.
        banned[zero : max(own) + (not has_closed)] = True


def transcribe(
    config: GenerationConfig, speech: SpeechConfig, recording: Recording, max_tokens: int
) -> Search[Transcript]:
    """It takes the first window to be encoded already."""
    opening = speech.opening(recording.language, recording.task)
    if opening and opening[0] is None:
        opening[0] = (yield from _first_among([*speech.languages.values()], config))[0]
    frames, zero = recording.spectrogram.shape[1], speech.no_timestamps + 1
    has_timestamps = recording.has_timestamps or speech.has_timestamps or frames > speech.window
    prefix = (
        *((speech.previous, *recording.context) if recording.context else ()),
        config.start,
        *(token for token in opening if token is not None),
        *(() if has_timestamps else (speech.no_timestamps,)),
    )
    common = config, prefix, min(len(prefix) + max_tokens, speech.max_positions)
    rules = TimestampRules(*common, speech) if has_timestamps else Rules(*common)
    seek, segments = 0, []
    while seek < frames:
        if seek:
            yield Source(window_at(recording, seek, speech.window))
        no_speech = 0.0
        if recording.has_timestamps:
            no_speech = math.exp((yield from _first_among([zero - 2], config))[1])
        best = (yield from search(rules))[0]
        tokens = tuple(token for token in best.chosen if token not in config.ends)
        spans, read = _split(tokens, zero, min(frames - seek, speech.window))
        segments += [
            Segment(
                seek,
                (seek + a) / FRAMES_PER_SECOND,
                (seek + b) / FRAMES_PER_SECOND,
                own,
                best,
                no_speech,
            )
            for a, b, own in spans
        ]
        seek += read
    codes = (code for code, token in speech.languages.items() if token in opening)
    return Transcript(next(codes, "en"), segments)


def window_at(recording: Recording, seek: int, size: int) -> np.ndarray:
    part = recording.spectrogram[:, seek : seek + size]
    return np.pad(part, [(0, 0), (0, size - part.shape[1])])


def _first_among(allowed: list[int], config: GenerationConfig) -> Search[tuple[int, float]]:
    """The likeliest of these after the start token, and its log-probability."""

    def ban(tokens: Ids, banned: np.ndarray) -> None:
        banned[:] = True
        banned[allowed] = False

    (found,) = yield Step([(config.start,)], ban=ban)
    return found[0]


def _split(tokens: Ids, zero: int, frames: int) -> tuple[list[tuple[int, int, Ids]], int]:
    """A window's whole segments, each with its first and last frame, and the frames to move on by.

    Two timestamps in a row part two segments. Text after the last such pair was cut off by the end
    of the window, unless a timestamp closes it, and is left for the next window.
    """

    def frame(index: int) -> int:
        return max(tokens[index] - zero, 0) * FRAMES_PER_POSITION

    is_time = [token >= zero for token in tokens]
    cuts = [index for index in range(1, len(tokens)) if is_time[index - 1] and is_time[index]]
    if not cuts:
        times = [frame(index) for index in range(len(tokens)) if is_time[index]]
        return [(0, times[-1] if times and times[-1] else frames, tokens)], frames
    is_closed = is_time[-2:] == [False, True]
    bounds = [0, *cuts, *[len(tokens)] * is_closed]
    spans = [(frame(a), frame(b - 1), tokens[a:b]) for a, b in itertools.pairwise(bounds)]
    # A segment that ends at 0 would have the same window read for ever.
    return spans, frames if is_closed else spans[-1][1] or frames
