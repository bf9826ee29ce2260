"""Hugging Face folders of the Llama family. Nothing here imports TensorFlow or runs their code."""

import functools
import os
from typing import TYPE_CHECKING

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
from predictor.language.family import Parts, Transformer
from predictor.language.prompts import PromptSettings
from predictor.models import families
from predictor.models.llama import weights
from predictor.models.llama.tokenizer import CheckpointTokenizers
from predictor.text.tokenizer_files import read_json

if TYPE_CHECKING:
    from predictor.layers.causal_lm import CausalLM


def transformer_of(run: Run, layout: Layout, prompts: PromptSettings) -> Transformer:
    return transformer_at(described_in(run, layout), prompts, run.log_dir)


def described_in(run: Run, layout: Layout) -> str:
    """The newest whole folder with a config. Raises TransientError until there is one."""
    scanned = Finder(run.train_dir, run.only, layout).scan()
    found = [each.path for each in reversed(scanned) if not layout.lacks(each)]
    folders = [os.path.join(run.train_dir, run.only)] if run.only else [*found, run.log_dir]
    for folder in folders:
        names = files.names_in(folder)
        if "adapter_config.json" in names and CONFIG_FILE not in names:
            raise BadInputError(f"{folder} holds an adapter; merge it into its model first")
        if CONFIG_FILE in names and files.stamp(os.path.join(folder, CONFIG_FILE))[0]:
            return folder
    if found:
        raise BadInputError(f"{folders[0]} has no {CONFIG_FILE} to say what its model is")
    raise TransientError(f"no checkpoint in {run.train_dir} is whole yet")


def transformer_at(folder: str, prompts: PromptSettings, run_dir: str = "") -> Transformer:
    architecture = architecture_at(folder)
    tokenizers = CheckpointTokenizers(
        folder, run_dir, prompts, architecture.vocab_size, architecture.max_positions
    )
    family = read_json(os.path.join(folder, CONFIG_FILE))["model_type"]
    return Transformer(family, architecture, functools.partial(_read, architecture), tokenizers.at)


def architecture_at(folder: str) -> "CausalLM":
    given = read_json(path := os.path.join(folder, CONFIG_FILE))
    try:
        model = families.from_config(given)
    except BadInputError as error:
        raise BadInputError(f"in {path}, {error}") from error
    if weights.has_own_output_layer(model, folder):
        return families.from_config({**given, "tie_word_embeddings": False})
    return model


def _read(architecture: "CausalLM", folder: str) -> Parts:
    name = os.path.basename(folder)
    try:
        if field := architecture.first_difference(architecture_at(folder)):
            raise WrongCheckpointError(f"{name} is of another model: it differs in {field}")
        yield from weights.read(architecture, folder)
    except BadInputError as error:
        raise WrongCheckpointError(str(error)) from error
    except OSError as error:
        raise UnreadableCheckpointError(f"{name} is unreadable: {excerpt(error)}") from error
