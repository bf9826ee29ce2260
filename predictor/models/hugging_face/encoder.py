"""A text encoder, which either classifies texts or embeds them."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from heartbeat.errors import (
    BadInputError,
    MissingTokenizerError,
    UnreadableCheckpointError,
    WrongCheckpointError,
    excerpt,
)
from predictor.backends import backend_for
from predictor.checkpoints.layouts import BASE, Run
from predictor.checkpoints.layouts.model_folder import CONFIG_FILE
from predictor.encoding import pooling
from predictor.encoding.inputs import NO_TOKEN, InputMaker
from predictor.encoding.instance import EncoderInstance, Pipeline
from predictor.encoding.programs import EncoderPrograms
from predictor.generation.generator import Supervision
from predictor.generation.module_runner import ModuleRunner
from predictor.layers.config import not_implemented
from predictor.layers.encoder import ClassificationHead, Encoder
from predictor.models.base import Capability
from predictor.models.hugging_face import hub, sentence_transformers
from predictor.models.hugging_face.tokenizer import CheckpointTokenizers
from predictor.models.signatures import SignatureModel
from predictor.tensors.dtypes import FLOAT32, INT32, STRING, specs_of
from predictor.tensors.signature import DEFAULT_SIGNATURE, Signature
from predictor.text.codecs import HuggingFaceCodec
from predictor.text.tokenizer import PromptSettings, Tokenizer, Vocabulary
from predictor.text.tokenizer_files import TokenizerFiles, read_json


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class EncoderModel(SignatureModel):
    architecture: Encoder
    tokenizer_at: Callable[[str | None], Tokenizer]

    # Texts are packed well only if there are many to choose from.
    rows_at_once = 512

    def open(self, device: Any, supervision: Supervision) -> EncoderInstance:
        runtime = device.runtimes[0]
        backend = backend_for(runtime.platform, self.dtype, self.options.language.backend)
        runner = ModuleRunner.of(self.architecture, backend, runtime)
        programs = EncoderPrograms(self.architecture, runner)
        return EncoderInstance(programs, supervision, self.weights_at, self.pipeline_at)

    def pipeline_at(self, folder: str | None) -> Pipeline:
        """That of a checkpoint, or for None of the one that described the run.

        It raises BadCheckpointError.
        """
        found, folder = self.tokenizer_at(folder).files, folder or self.folder
        if folder == BASE.path:
            folder = hub.base_folder(self.options.base_model)
        name = os.path.basename(folder)
        if not isinstance(found.codec, HuggingFaceCodec):
            raise MissingTokenizerError(f"{name} has no tokenizer yet; --tokenizer can name one")
        try:
            return self._pipeline(folder, found)
        except BadInputError as error:
            raise WrongCheckpointError(f"in {name}, {error}") from error
        except OSError as error:
            raise UnreadableCheckpointError(f"{name} is unreadable: {excerpt(error)}") from error

    def _pipeline(self, folder: str, found: TokenizerFiles) -> Pipeline:
        model, settings = self.architecture, sentence_transformers.settings_in(folder)
        tokenizer = self._with_limit(found, settings.limit)
        inputs = InputMaker(tokenizer, settings.prompts, settings.lowers_case)
        if model.head:
            if modules := sentence_transformers.modules_in(folder):
                raise not_implemented("the module after a classifier", modules[0][0])
            activation = settings.activation or _activation(model.head, folder)
            return Pipeline(inputs, pooling.Pooling(), [activation])
        pooled, steps = sentence_transformers.embedding_steps(folder, model.hidden_size)
        return Pipeline(inputs, pooled, [*steps, lambda x: x[:, : settings.dimensions]])

    def _with_limit(self, found: TokenizerFiles, saved: int | None) -> Tokenizer:
        """--prefix_max_len decides, or else sentence-transformers' setting, or the tokenizer's."""
        assert found.codec
        limit = (
            self.options.prompts.prefix_max_len or saved or found.settings.get("model_max_length")
        )
        most, end = self.architecture.max_positions, found.codec.end
        limit = int(min(limit, most)) if isinstance(limit, int | float) else most
        if limit <= len(found.codec.start) + len(found.codec.pair.middle) + len(end):
            raise BadInputError(f"a limit of {limit} tokens leaves no room for a text")
        vocabulary = Vocabulary(self.architecture.vocab_size, None, end[-1] if end else 0)
        return Tokenizer(PromptSettings(add_eos=bool(end)), vocabulary, limit, found)


def model_of(run: Run, **common: Any) -> EncoderModel:
    architecture, options = common["architecture"], common["options"]
    dataclasses.replace(options.language, dtype=None, backend=None, base_model="").require_unused(
        "an encoder has no cache and makes no drafts"
    )
    sizes, head = (architecture.vocab_size, architecture.max_positions), architecture.head
    tokenizers = functools.cache(
        lambda: CheckpointTokenizers(common["folder"], run.log_dir, options.prompts, *sizes)
    )
    capabilities = Capability.CLASSIFY if head else Capability.EMBED
    if head and len(head.labels) == 1:
        capabilities |= Capability.RANK
    return EncoderModel(
        **common,
        capabilities=capabilities,
        signatures=_signatures(head),
        tokenizer_at=lambda path: tokenizers().at(path),
    )


def _activation(head: ClassificationHead, folder: str) -> pooling.Step:
    """As in transformers' pipeline, a lone label has a sigmoid unless it is said to be a number."""
    if read_json(os.path.join(folder, CONFIG_FILE)).get("problem_type") == "regression":
        return lambda logits: logits
    if head.problem_type == "single_label_classification":
        return lambda logits: np.exp(pooling.log_softmax(logits))
    return pooling.sigmoid


def _signatures(head: ClassificationHead | None) -> dict[str, Signature]:
    outputs = specs_of(INT32, "tokens")
    if head:
        outputs |= specs_of(STRING, "label") | specs_of(FLOAT32, "score")
        outputs |= specs_of(FLOAT32, "scores", "logits", row=(len(head.labels),))
    else:
        outputs |= specs_of(FLOAT32, "embedding", row=(None,))
    feeds = specs_of(STRING, "text") | specs_of(
        STRING, "text_pair" if head else "prompt_name", optional=True
    )
    text = Signature("text", feeds, outputs, rows_are_independent=True)
    ids = Signature("ids", specs_of(INT32, "ids", row=(None,)), outputs, True, {"ids": NO_TOKEN})
    return {"text": text, "ids": ids, "default": text, DEFAULT_SIGNATURE: text}
