"""The `checkpoint-STEP/` folders of transformers' Trainer, and the final model in the run's root.

A Trainer writes the config, the weights, the tokenizer and its own state, in that order and in
place, and ends with trainer_state.json.
"""

import contextlib
import dataclasses
import functools
import logging
import math
import os
import re
import time
from collections.abc import Collection, Iterable, Sequence

from heartbeat.errors import BadCheckpointError, UnreadableCheckpointError
from predictor import digests, files
from predictor.checkpoints.layouts import Checkpoint, Stamp, containers
from predictor.checkpoints.layouts.entry import EntryLayout, inner, reading, without
from predictor.checkpoints.layouts.pattern import SETTLED_SECONDS
from predictor.checkpoints.layouts.weight_files import (
    ADAPTER_CONFIG_FILE,
    CONFIG_FILE,
    INDEX_SUFFIX,
    PREFERRED,
    read_object,
    shard_series,
    weight_files,
)

log = logging.getLogger(__name__)

STATE_FILE = "trainer_state.json"
MODULES_FILE = "modules.json"
TEMPLATES_FOLDER = "additional_chat_templates"

_FINAL = "final.step-"
_NAME = re.compile(r"(?:checkpoint-|final\.step-)([0-9]{1,18})")
_WEIGHTS = re.compile(r".*\.safetensors|(pytorch|adapter)_model.*\.bin|.*\.distcp|.*_states\.pt")
# A subclass of Trainer may save more, such as a projector or a value head, as a PyTorch file.
_OTHER_TENSORS = re.compile(
    r"(?!(.*/)?(optimizer|scheduler|scaler|rng_state|training_args)).*\.(bin|pt|pth)"
)
_CUSTOM_CODE = re.compile(r"(modeling|configuration|tokenization)_\w+\.py")
_VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
)
_TOKENIZER_SETTINGS = (
    "merges.txt",
    "source.spm",
    "target.spm",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
_CONFIGS = CONFIG_FILE, "generation_config.json"
_MODEL_CONFIGS = CONFIG_FILE, ADAPTER_CONFIG_FILE
_DESCRIPTIONS = frozenset((*_VOCABULARIES, *_TOKENIZER_SETTINGS, *_CONFIGS, *_MODEL_CONFIGS)) | {
    "preprocessor_config.json",
    "processor_config.json",
    MODULES_FILE,
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
}

# A copy writes a folder's files in any order, but with no longer a pause than this between two.
_PAUSE_SECONDS = 2.0
_SLOWEST_COPY_BYTES_PER_SECOND = 10e6
_BETWEEN_SHARDS_SECONDS = 30.0


class HuggingFaceLayout(EntryLayout):
    title = "Hugging Face checkpoints"
    holds_graphs = False

    def step_of(self, name: str) -> int | None:
        return int(match[1]) if (match := _NAME.fullmatch(name)) else None

    def read(self, directory: str, name: str, entries: Sequence[str]) -> Checkpoint:
        """With the tokenizer or the config of the run's root, if the folder has none."""
        own = super().read(directory, name, entries)
        names = set(map(inner, own.file_names))
        if not any(map(_WEIGHTS.fullmatch, names)):
            return own
        borrowed = stamps_of(directory, name, _borrowed(directory, names))
        if not borrowed:
            return own
        stamps = tuple(sorted((*own.stamps, *borrowed)))
        names_borrowed = tuple(each[0] for each in borrowed)
        return self.with_rewrites(dataclasses.replace(own, stamps=stamps, borrowed=names_borrowed))

    def reread(self, checkpoint: Checkpoint) -> Checkpoint:
        if not checkpoint.is_in_root:
            return super().reread(checkpoint)
        return self._read_root(checkpoint.path, files.names_in(checkpoint.path), checkpoint.step)

    def is_last(self, file_name: str) -> bool:
        if self._has_state(file_name):
            return inner(file_name) == STATE_FILE
        return inner(file_name) in _MODEL_CONFIGS

    def _has_state(self, name: str) -> bool:
        """Whether the checkpoint of this name, or with this file, needs a trainer_state.json."""
        return not name.startswith(_FINAL)

    def is_sampled(self, file_name: str) -> bool:
        return bool(_WEIGHTS.fullmatch(inner(file_name)))

    def decides(self, file_name: str) -> bool:
        name = inner(file_name)
        return _is_of_the_model(name) or bool(_OTHER_TENSORS.fullmatch(name))

    def saved_at(self, checkpoint: Checkpoint) -> int:
        """A later edit of the tokenizer or the config does not count."""
        saved = (
            modified
            for name, _, modified in checkpoint.stamps
            if self.is_sampled(name) or (self._has_state(name) and self.is_last(name))
        )
        return max(saved, default=checkpoint.written_at)

    def lacks(self, checkpoint: Checkpoint) -> str | None:
        names = set(map(inner, checkpoint.file_names))
        if not any(map(self.is_last, checkpoint.file_names)):
            wanted = STATE_FILE if self._has_state(checkpoint.name) else CONFIG_FILE
            return without(checkpoint, wanted)
        if not (weights := list(filter(_WEIGHTS.fullmatch, names))):
            return without(checkpoint, "weights")
        # Shards that are not chosen may be the remains of an earlier save.
        if names.isdisjoint(PREFERRED) and not any(each.endswith(INDEX_SUFFIX) for each in names):
            for (_, total), shards in shard_series(weights).items():
                if (count := len(shards)) != total:
                    return f"{checkpoint.name} is incomplete: it has {count} of {total} shards"
        return None

    def unfinished(self, checkpoint: Checkpoint) -> str | None:
        for last in filter(self.is_last, checkpoint.file_names):
            if read_object(checkpoint.path_of(last)) is None:
                return f"{checkpoint.name} is incomplete: {inner(last)} is cut short"
        paths = {inner(name): checkpoint.path_of(name) for name in checkpoint.file_names}
        chosen = weight_files(checkpoint.name, paths)
        weights = [name for name in paths if _WEIGHTS.fullmatch(name)]
        if chosen.names:
            weights = [*chosen.names, *(name for name in weights if name.startswith("adapter_"))]
        sizes = {inner(name): size for name, size, _ in checkpoint.stamps}
        for name in weights:
            if not sizes[name] or containers.is_whole(paths[name], sizes[name]) is False:
                return f"{checkpoint.name} is incomplete: {name} is cut short"
        last_file = STATE_FILE if self._has_state(checkpoint.name) else chosen.index_file
        problem = rewrite_under_way(checkpoint.own_stamps, weights, last_file, time.time())
        return problem and f"{checkpoint.name} is being rewritten: {problem}"

    def is_final(self, checkpoint: Checkpoint) -> bool:
        if not self._has_state(checkpoint.name):
            return True
        last = (read_object(f"{checkpoint.prefix}/{STATE_FILE}") or {}).get("max_steps")
        return isinstance(last, int) and 0 < last <= checkpoint.step

    def final_model(
        self, directory: str, entries: Collection[str], last_saved: Checkpoint, last_step: int
    ) -> Checkpoint | None:
        """What `Trainer.save_model` left in the run's root, unless it only repeats `last_saved`.

        Its step is that of a trainer_state.json beside it, or else the one after `last_step`. It
        never takes a checkpoint's own step, since it may hold the weights of the best one instead.
        """
        if not any(name in entries for name in _MODEL_CONFIGS):
            return None
        root = self._read_root(directory, entries, last_step + 1)
        if self.lacks(root):
            return None
        state = stamps_of(directory, root.name, [STATE_FILE] if STATE_FILE in entries else [])
        is_settled = abs(time.time() - root.written_at / 1e9) >= SETTLED_SECONDS
        try:
            return _as_final_model(self, root, tuple(state), last_saved, is_settled)
        except UnreadableCheckpointError as error:
            raise OSError(str(error)) from error
        except BadCheckpointError as error:
            if is_settled:
                _warn_once(f"the model in {directory} itself is passed over: {error}")
            return None

    def _read_root(self, directory: str, entries: Collection[str], step: int) -> Checkpoint:
        name = f"{_FINAL}{step}"
        wanted = filter(_is_of_the_model, with_inner_files(directory, entries))
        stamps = tuple(sorted(stamps_of(directory, name, wanted)))
        return self.with_rewrites(
            Checkpoint(step, os.path.join(directory, name), stamps, is_in_root=True)
        )


HUGGING_FACE = HuggingFaceLayout()


def model_files(folder: str) -> dict[str, str]:
    """The path of each file that belongs to the checkpoint in `folder`, by the file's name.

    A Trainer's checkpoint that has no tokenizer, or no config, has that of the run's root.
    """
    root, name = os.path.split(folder)
    own = {
        each: os.path.join(folder, each)
        for each in with_inner_files(folder, files.names_in(folder))
    }
    if not HUGGING_FACE.is_part(name):
        return own
    borrowed = (inner(each[0]) for each in stamps_of(root, name, _borrowed(root, own)))
    return own | {each: os.path.join(root, each) for each in borrowed}


def descriptions_in(folder: str, base: str = "") -> dict[str, str]:
    """As `model_files`, for the tokenizer and the configs. `base` lends what the folder lacks."""
    paths = model_files(folder)
    if base:
        lent = *_borrowed(base, paths), "preprocessor_config.json", "processor_config.json"
        paths = {name: os.path.join(base, name) for name in lent} | paths
    wanted = _DESCRIPTIONS - {ADAPTER_CONFIG_FILE}
    return {
        name: path
        for name, path in paths.items()
        if (name in wanted or name.endswith(".jinja")) and files.exists(path)
    }


def with_inner_files(folder: str, entries: Collection[str]) -> list[str]:
    """A folder's entries, with the files of the model's own inner folders in place of those.

    They hold named chat templates, or the modules of sentence-transformers.
    """
    has_modules, names = MODULES_FILE in entries, []
    for entry in entries:
        if entry == TEMPLATES_FOLDER or (has_modules and is_module_folder(entry)):
            names += [f"{entry}/{name}" for name in files.names_in(os.path.join(folder, entry))]
        else:
            names.append(entry)
    return names


def is_module_folder(name: str) -> bool:
    return bool(re.fullmatch(r"[0-9]+_\w+", name))


def stamps_of(folder: str, checkpoint_name: str, names: Iterable[str]) -> list[Stamp]:
    """The stamps of those `names` that `folder` has, as files of the checkpoint of that name."""
    stamps = []
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            stamps.append((f"{checkpoint_name}/{name}", *files.stamp(os.path.join(folder, name))))
    return stamps


def rewrite_under_way(
    stamps: Sequence[Stamp], weights: Collection[str], last_file: str | None, now: float
) -> str | None:
    """Why files that are each whole seem to be of two saves, the second of them not finished.

    A save ends with `last_file`, so weights that are newer than that file may be of a later save.
    A copy, which writes the files in any order, leaves such weights too, but after no long pause.
    So does an edit by hand, but that leaves the config alone, with which a save begins.
    """
    by_time = sorted((modified / 1e9, inner(name), size) for name, size, modified in stamps)
    ended = next((modified for modified, name, _ in by_time if name == last_file), math.inf)
    later = [each for each in by_time if each[0] > ended]
    names = [name for _, name, _ in later]
    if not (renewed := [name for name in names if name in weights]):
        return None
    first = next(at for at, name in enumerate(names) if name in (*_MODEL_CONFIGS, *weights))
    pause = later[first][0] - (later[first - 1][0] if first else ended)
    copied_bytes = sum(size for _, _, size in later[: first + 1])
    follows_a_pause = pause > _PAUSE_SECONDS + copied_bytes / _SLOWEST_COPY_BYTES_PER_SECOND
    has_new_config = any(name in _MODEL_CONFIGS for name in names)
    has_old_shards, is_of_a_trainer = len(renewed) < len(weights), last_file == STATE_FILE

    problem = f"{renewed[0]} is newer than {last_file}"
    if follows_a_pause and has_new_config and (is_of_a_trainer or has_old_shards):
        # This is a save. If its writer was killed, then no wait makes the folder whole.
        return f"{problem}; if you changed the folder yourself, touch {last_file}"
    # This is a copy or an edit, which is over once the files have been still for a while.
    still_for = abs(now - later[-1][0])
    if follows_a_pause and has_old_shards:
        return problem if still_for < _BETWEEN_SHARDS_SECONDS else None
    return problem if is_of_a_trainer and still_for < SETTLED_SECONDS else None


def _is_of_the_model(name: str) -> bool:
    """Whether transformers reads a file of this name: weights, a tokenizer, a config or code."""
    describes = os.path.basename(name) in _DESCRIPTIONS or name.endswith((".jinja", INDEX_SUFFIX))
    return describes or bool(_WEIGHTS.fullmatch(name) or _CUSTOM_CODE.fullmatch(name))


def _borrowed(root: str, own: Collection[str]) -> list[str]:
    """The names to look for in the run's root. A tokenizer's files come with its vocabulary."""
    wanted: list[str] = []
    for needed, rest in ((_VOCABULARIES, _TOKENIZER_SETTINGS), (_CONFIGS[:1], _CONFIGS[1:])):
        if not any(name in own for name in needed) and stamps_of(root, "", needed):
            wanted += [*needed, *rest]
    if _VOCABULARIES[0] in wanted and files.exists(os.path.join(root, TEMPLATES_FOLDER)):
        wanted += with_inner_files(root, [TEMPLATES_FOLDER])
    return [name for name in wanted if name not in own]


@functools.lru_cache(maxsize=64)
def _as_final_model(
    layout: HuggingFaceLayout,
    root: Checkpoint,
    state: tuple[Stamp, ...],
    last_saved: Checkpoint,
    is_settled: bool,
) -> Checkpoint | None:
    """`root` with its step, or None if it repeats `last_saved` or is from before it.

    The arguments are the key of the cache, which spares an idle poll any reading of files. `state`
    has the stamp of the root's trainer_state.json, if there is one.
    """
    layout.require_whole(root)
    with reading(root):
        step = (read_object(f"{root.path}/{STATE_FILE}") or {}).get("global_step") if state else 0
        if type(step) is int and root.step <= step < 10**18:
            return layout.reread(dataclasses.replace(root, step=step))
        # Its tokenizer may still be on its way, so at first only other weights make it new.
        compared = layout.decides if is_settled else layout.is_sampled
        is_alike = layout.hash_of_samples(root) == layout.hash_of_samples(last_saved)
        if is_alike and _repeats(root, last_saved, filter(compared, root.file_names)):
            return None
    if layout.saved_at(root) >= layout.saved_at(last_saved):
        return root
    _warn_once(
        f"the model in {root.path} itself is passed over: it is older than the last checkpoint; "
        "if it is the run's final model, touch its files"
    )
    return None


def _repeats(root: Checkpoint, other: Checkpoint, file_names: Iterable[str]) -> bool:
    """Whether `other` has each of these files of `root`, with the same content."""
    sizes = {name: size for each in (root, other) for name, size, _ in each.stamps}
    for name in file_names:
        twin = f"{other.name}/{inner(name)}"
        if sizes[name] != sizes.get(twin):
            return False
        if digests.digest(root.path_of(name), name) != digests.digest(other.path_of(twin), twin):
            return False
    return True


@functools.lru_cache(maxsize=64)
def _warn_once(message: str) -> None:
    log.warning("%s", message)
