"""A model with an encoder and a decoder, for text or for speech."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from heartbeat.errors import BadInputError
from predictor.audio import SAMPLE_RATE, spectrogram
from predictor.checkpoints.layouts import Run
from predictor.checkpoints.layouts.hugging_face import model_files
from predictor.engines.choose import Engine
from predictor.generation.generator import Generator, Supervision
from predictor.generation.settings import SEQ2SEQ_FIELDS
from predictor.layers.config import not_implemented
from predictor.models.base import Capability, ModelOptions
from predictor.models.hugging_face.tokenizer import CheckpointTokenizers
from predictor.models.language import LanguageModel, Plan
from predictor.models.layered import LayeredModel
from predictor.seq2seq.answers import NO_SAMPLING
from predictor.seq2seq.config import Fields, GenerationConfig
from predictor.seq2seq.speech import FRAMES_PER_POSITION, SpeechConfig
from predictor.seq2seq.tokenizer import Seq2SeqTokenizer
from predictor.text.tokenizer import Tokenizer
from predictor.text.tokenizer_files import TokenizerFiles, read_json

if TYPE_CHECKING:
    from predictor.layers.seq2seq_lm import Seq2SeqLM

_FEATURES = {"sampling_rate": SAMPLE_RATE, "dither": 0, "padding_value": 0}
_FEATURES |= {"n_fft": spectrogram.WINDOW, "hop_length": spectrogram.HOP}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Seq2SeqModel(LayeredModel, LanguageModel):
    architecture: "Seq2SeqLM"
    tokenizer_at: Callable[[str | None], Seq2SeqTokenizer]

    def engine(self) -> Engine:
        """It runs on one chip."""
        return dataclasses.replace(super().engine(), partitions=1)

    def plan(
        self,
        batch_size: int | None,
        lengths: Mapping[int, int] | None = None,
        more_to_come: bool = False,
    ) -> Plan:
        """`batch_size` counts beams."""
        language = dataclasses.replace(self.options.language, dtype=self.dtype)

        def open_generator(device: Any, supervision: Supervision) -> Generator:
            from predictor.seq2seq.engine import Seq2SeqEngine
            from predictor.seq2seq.generator import Seq2SeqGenerator

            runtime, first = device.runtimes[0], self.tokenizer_at(None)
            engine = Seq2SeqEngine(
                self.architecture, runtime, language, supervision, first, batch_size
            )
            return Seq2SeqGenerator(
                engine, lambda path: engine.load(self.tokenizer_at(path), self.weights_at(path))
            )

        return Plan(self.engine(), open_generator)


def model_of(run: Run, **common: Any) -> Seq2SeqModel:
    architecture, options = common["architecture"], common["options"]
    is_speech, asked = bool(architecture.num_mel_bins), options.language
    if is_speech:
        asked.refuse(["source_prefix"], "it reads speech")
    else:
        asked.refuse(["language", "task"], "it reads text; --source_prefix can name T5's task")
    tokenizers = functools.cache(
        lambda: _Tokenizers(
            common["folder"], run.log_dir, options, architecture, common["adapted_folder"]
        )
    )
    reads = Capability.TRANSCRIBE if is_speech else Capability.TRANSLATE
    return Seq2SeqModel(
        **common,
        capabilities=reads | Capability.GENERATE | Capability.SCORE,
        tokenizer_at=lambda path: tokenizers().at(path),  # type: ignore[arg-type,return-value]
        identity={name: getattr(asked, name) for name in SEQ2SEQ_FIELDS},
        why_no_sampling=NO_SAMPLING,
    )


class _Tokenizers(CheckpointTokenizers):
    """Each has its checkpoint's generation config, with the flags in place of its fields."""

    def __init__(
        self, folder: str, run_dir: str, options: ModelOptions, model: "Seq2SeqLM", base: str
    ) -> None:
        self._asked, self._model = options.language, model
        limit = min(options.prompts.prefix_max_len or 1 << 30, model.max_source_positions)
        prompts = dataclasses.replace(options.prompts, prefix_max_len=limit)
        super().__init__(folder, run_dir, prompts, model.vocab_size, limit, base)

    def _read(self, folder: str) -> Tokenizer:
        if self._model.num_mel_bins:
            _check_features(folder)
        return super()._read(folder)

    def _tokenizer(self, found: TokenizerFiles, configs: Sequence[Mapping[str, Any]]) -> Tokenizer:
        model, asked = self._model, self._asked
        own, of_model = configs
        # As in transformers, config.json counts only where there is no generation config.
        given = {"forced_decoder_ids": of_model.get("forced_decoder_ids")}
        given |= {name: value for name, value in (own or of_model).items() if value is not None}
        flags = {name: getattr(asked, name) for name in ("num_beams", "language", "task")}
        fields = Fields(given | {k: v for k, v in flags.items() if v}, model.vocab_size)
        try:
            generation, speech = GenerationConfig.of(fields), None
            if model.num_mel_bins:
                window = FRAMES_PER_POSITION * model.max_source_positions
                speech = SpeechConfig.of(fields, model.num_mel_bins, window, model.max_positions)
        except BadInputError as error:
            raise BadInputError(f"in the generation config, {error}") from error
        vocabulary = super()._tokenizer(found, configs).vocabulary
        return Seq2SeqTokenizer(
            *(self._prompts, vocabulary, self._limit, found),
            generation=generation,
            speech=speech,
            source_prefix=asked.source_prefix,
            max_positions=model.max_positions,
        )


def _check_features(folder: str) -> None:
    paths = model_files(folder)
    for name in ("preprocessor_config.json", "processor_config.json"):
        given = read_json(paths[name]) if name in paths else {}
        given = inner if isinstance(inner := given.get("feature_extractor"), dict) else given
        for field, usual in _FEATURES.items():
            if given.get(field, usual) != usual:
                problem = not_implemented(field, given[field])
                raise BadInputError(f"in {os.path.join(folder, name)}, {problem}")
