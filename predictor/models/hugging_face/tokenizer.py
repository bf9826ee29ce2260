"""The tokenizer, chat template and end tokens that belong to each checkpoint of a run."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from heartbeat.errors import (
    BadInputError,
    MissingTokenizerError,
    UnreadableCheckpointError,
    WrongCheckpointError,
    excerpt,
)
from predictor.checkpoints.layouts import BASE
from predictor.checkpoints.layouts.hugging_face import model_files
from predictor.checkpoints.layouts.model_folder import CONFIG_FILE
from predictor.text.tokenizer import PromptSettings, Tokenizer, Vocabulary
from predictor.text.tokenizer_files import TokenizerFiles, find_tokenizer, read_json


class CheckpointTokenizers:
    """Raises BadInputError if a flag's tokenizer, or that of `folder`, cannot be used."""

    def __init__(
        self,
        folder: str,
        run_dir: str,
        prompts: PromptSettings,
        vocab_size: int,
        context: int,
        base: str = "",
    ) -> None:
        """An adapter has the files of the folder `base` where it has none of its own."""
        self._fallback = list(filter(None, [run_dir, base]))
        self._base = base
        self._prompts = prompts
        self._vocab_size = vocab_size
        self._limit = prompts.prefix_max_len or context
        self._first = self._tokenizer(TokenizerFiles(), _configs(folder, self._base))
        with contextlib.suppress(MissingTokenizerError):
            self._first = self._read(folder)
        self._has_had_one = self._first.prefers_text

    def at(self, folder: str | None) -> Tokenizer:
        """That of the checkpoint in `folder`, or for None of the one that described the run.

        The base has that one too, so that it is asked in the same tokens as the run's checkpoints.
        A run that has never had a tokenizer takes and gives ids. Raises BadCheckpointError.
        """
        if folder is None or folder == BASE.path:
            return self._first
        name = os.path.basename(folder)
        try:
            own = self._read(folder)
        except BadInputError as error:
            raise WrongCheckpointError(str(error)) from error
        except OSError as error:
            raise UnreadableCheckpointError(f"{name} is unreadable: {excerpt(error)}") from error
        if self._has_had_one and not own.prefers_text:
            raise MissingTokenizerError(f"{name} has no tokenizer yet; --tokenizer can name one")
        self._has_had_one = own.prefers_text
        return own

    def _read(self, folder: str) -> Tokenizer:
        configs, flags = _configs(folder, self._base), self._prompts
        folders = [folder, *self._fallback]
        return self._tokenizer(
            find_tokenizer(folders, flags.tokenizer, flags.spm_model, configs[-1]), configs
        )

    def _tokenizer(self, found: TokenizerFiles, configs: Sequence[Mapping[str, Any]]) -> Tokenizer:
        def ids(name: str) -> Iterator[int]:
            """The tokenizer's own comes first, since that is the one that a trainer appends."""
            codec = found.codec
            own = codec and name in codec.named and codec.id_of(codec.named[name])
            for value in (own, *(config.get(f"{name}_id") for config in configs)):
                for token in value if isinstance(value, list) else [value]:
                    if type(token) is int and 0 <= token < self._vocab_size:
                        yield token

        bos = next(ids("bos_token"), None) if self._prompts.spm_model else None
        # An id past the vocabulary is never chosen, so a model with no end token never ends early.
        ends = [*ids("eos_token")] or [self._vocab_size]
        vocabulary = Vocabulary(self._vocab_size, bos, ends[0], frozenset(ends))
        return Tokenizer(
            self._prompts, vocabulary, self._limit, found, generation_config=configs[0]
        )


def _configs(folder: str, base: str) -> list[dict[str, Any]]:
    paths = (model_files(base) if base else {}) | model_files(folder)
    names = "generation_config.json", CONFIG_FILE
    return [read_json(paths[name]) if name in paths else {} for name in names]
