"""Hugging Face folders of the Llama family. Nothing here imports TensorFlow or runs their code."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

from heartbeat.errors import (
    BadInputError,
    TransientError,
    UnreadableCheckpointError,
    WrongCheckpointError,
    excerpt,
)
from predictor import files
from predictor.checkpoints.find import Finder
from predictor.checkpoints.layouts import Layout, Run
from predictor.checkpoints.layouts.model_folder import CONFIG_FILE
from predictor.language.architecture import Architecture
from predictor.language.codecs import TokenizerJson
from predictor.language.family import Parts, Transformer
from predictor.language.prompts import PromptSettings, Tokenizer, Vocabulary
from predictor.language.tokenizer_files import find_tokenizer, read_json
from predictor.models.llama import config, weights


def transformer_of(run: Run, layout: Layout, prompts: PromptSettings) -> Transformer:
    return transformer_at(described_in(run, layout), prompts, run.log_dir)


def described_in(run: Run, layout: Layout) -> str:
    """The newest folder with a config. Raises TransientError while the first is being written."""
    scanned = Finder(run.train_dir, run.only, layout).scan()
    found = [each.path for each in reversed(scanned)]
    folders = [os.path.join(run.train_dir, run.only)] if run.only else [*found, run.log_dir]
    for folder in folders:
        names = files.names_in(folder)
        if "adapter_config.json" in names and CONFIG_FILE not in names:
            raise BadInputError(f"{folder} holds an adapter; merge it into its model first")
        if CONFIG_FILE in names and files.stamp(os.path.join(folder, CONFIG_FILE))[0]:
            return folder
    if any(not layout.lacks(each) for each in scanned):
        raise BadInputError(f"{folders[0]} has no {CONFIG_FILE} to say what its model is")
    raise TransientError(f"no checkpoint in {run.train_dir} has a {CONFIG_FILE} yet")


def transformer_at(folder: str, prompts: PromptSettings, run_dir: str = "") -> Transformer:
    architecture = architecture_at(folder)
    others = [run_dir] if run_dir else []
    first = _tokenizer(architecture, prompts, [folder, *others])

    def tokenizer_at(path: str | None) -> Tokenizer:
        try:
            own = path and _tokenizer(architecture, prompts, [path, *others])
        except BadInputError as error:
            raise WrongCheckpointError(str(error)) from error
        return own if own and own.prefers_text and own.fingerprint != first.fingerprint else first

    family = read_json(os.path.join(folder, CONFIG_FILE))["model_type"]
    return Transformer(family, architecture, functools.partial(_read, architecture), tokenizer_at)


def architecture_at(folder: str) -> Architecture:
    given = read_json(path := os.path.join(folder, CONFIG_FILE))
    try:
        return config.architecture_of(given)
    except BadInputError as error:
        raise BadInputError(f"in {path}, {error}") from error


def _read(architecture: Architecture, folder: str) -> Parts:
    name = os.path.basename(folder)
    try:
        own = dataclasses.asdict(architecture_at(folder))
        if other := [k for k, v in dataclasses.asdict(architecture).items() if own[k] != v]:
            raise WrongCheckpointError(f"{name} is of another model: it differs in {other[0]}")
        yield from weights.read(architecture, folder)
    except BadInputError as error:
        raise WrongCheckpointError(str(error)) from error
    except OSError as error:
        raise UnreadableCheckpointError(f"{name} is unreadable: {excerpt(error)}") from error


def _tokenizer(
    architecture: Architecture, prompts: PromptSettings, folders: Sequence[str]
) -> Tokenizer:
    found = find_tokenizer(prompts, folders)
    configs = [
        read_json(os.path.join(folders[0], name))
        for name in ("generation_config.json", CONFIG_FILE)
    ]

    def ids(name: str) -> Iterator[int]:
        values: list[Any] = [*(each.get(f"{name}_id") for each in configs), found.token(name)]
        for value in values:
            for token in value if isinstance(value, list) else [value]:
                if type(token) is int and 0 <= token < architecture.vocabulary:
                    yield token

    if isinstance(found.codec, TokenizerJson):
        bos = next(iter(found.codec.start), None)
    else:
        adds_bos = found.codec and found.config.get("add_bos_token", True)
        bos = next(ids("bos_token"), None) if adds_bos else None
    # An id past the vocabulary is never chosen, so a model without an end token never ends early.
    ends = [*ids("eos_token")] or [architecture.vocabulary]
    vocabulary = Vocabulary(architecture.vocabulary, bos, ends[0], frozenset(ends))
    limit = prompts.prefix_max_len or architecture.context
    return Tokenizer(prompts, vocabulary, limit, found.codec, found.template)
