"""`decoder serve --examples`: the decoder's job in a thread of the server, on its device."""

import contextlib
import dataclasses
import logging
import threading
import time
from concurrent import futures
from typing import TYPE_CHECKING

from absl.flags import FlagValues

from heartbeat.errors import BadInputError, DecoderError, excerpt
from heartbeat.threads import in_daemon_thread
from runner.cli import decode
from runner.decode.settings import DecodeSettings
from runner.serve.settings import ServeSettings

if TYPE_CHECKING:
    from predictor.checkpoints.scores import Score
    from runner.serve.server import Server

log = logging.getLogger(__name__)

# These end a job or multiply its instances, which is not for a part of a server to do.
_NOT_FOR_A_SERVER = {"once", "idle_timeout", "random_weights", "parallel_checkpoints"}
# A --scorer loads the model itself, so beside one these flags are the server's alone.
_OF_THE_SERVED_MODEL = (
    "base_model",
    "batch_size",
    "cache_mib",
    "draft_tokens",
    "dtype",
    "inference_graph",
    "tokenizer",
)
_POLL_SECONDS = 0.005
_CLOSING_SECONDS = 30.0
# Beside requests that never pause, scoring still gets a tenth of the time.
_WAIT_PER_SECOND_SCORED = 9
_LONGEST_WAIT_SECONDS = 5.0


def define_flags(flags: FlagValues) -> None:
    """Adds the decoder's flags that the server does not have."""
    decoders = _decoder_flags()
    for name in decoders:
        if name not in flags and name not in _NOT_FOR_A_SERVER:
            flags[name] = decoders[name]
            flags.register_key_flag_for_module(__name__, flags[name])


def _decoder_flags() -> FlagValues:
    flags = FlagValues()
    decode.define_flags(flags)
    flags.mark_as_parsed()
    return flags


def joined(
    flags: FlagValues, serving: ServeSettings
) -> tuple[ServeSettings, DecodeSettings | None]:
    """The settings of both jobs, made to agree. Without a way to score, there is no second."""
    own, policy = _decoder_flags(), serving.policy
    given = [name for name in own if name in flags and flags[name].present]
    if not {"examples", "scorer", "tasks", "datasets_file"} & set(given):
        added = flags.key_flags_by_module_dict()[__name__]
        if stray := [flag.name for flag in added if flag.present]:
            raise BadInputError(f"--{stray[0]} is for scoring, which needs --examples")
        return serving, None
    if not flags.ckpt_dir:
        raise BadInputError("scoring needs --ckpt_dir")
    if policy.follow == "best" and not policy.metric:
        raise BadInputError("name the metric, as in --follow best:loss")
    for name in given:
        own[name].parse(flags[name].value)
    if flags.scorer:
        for name in _OF_THE_SERVED_MODEL:
            own[name].unparse()
    scoring = dataclasses.replace(
        decode.decode_settings(own), best_metric=policy.metric, parallel_checkpoints=1
    )
    if policy.metric and "keep_best" not in given:
        # The trainer may delete the best checkpoint, and a restart would then not find it.
        scoring = dataclasses.replace(scoring, keep_best=1)
    scoring.check()
    policy = dataclasses.replace(policy, dataset=scoring.ranked_dataset)
    # The two share an engine only if they ask for the same one.
    batch_size = scoring.examples.batch_size if scoring.examples else serving.batch_size
    startup = dataclasses.replace(serving.startup, serves_and_scores=True)
    serving = dataclasses.replace(serving, policy=policy, batch_size=batch_size, startup=startup)
    return serving, scoring


def run(server: "Server", settings: DecodeSettings, stop: threading.Event) -> None:
    """Serves until `stop`. Scoring that fails before its first score ends the server too."""
    from runner.decode.job import decode as score_run

    # Whether the server is ready does not depend on scoring.
    monitor = server.monitor.part(lambda: None, has_own_facts=True)
    server.monitor.describe(scoring="as checkpoints land", slice_by=settings.slice_by)
    listener = _GivingWay(server)

    def score() -> None:
        try:
            with contextlib.closing(listener):
                outcome = score_run(
                    settings, monitor, stop, listener, supervisors=server.supervisors
                )
        except Exception as error:
            if not listener.has_scored:
                stop.set()
                raise
            is_a_bug = not isinstance(error, DecoderError)
            log.error("scoring has failed, and serving goes on: %s", error, exc_info=is_a_bug)
            server.monitor.describe(scoring=f"failed: {excerpt(error, 600)}")
        else:
            if not outcome.interrupted:
                log.info("scoring has ended, and serving goes on: %s", outcome.reason)
                server.monitor.describe(scoring=f"ended: {outcome.reason}")

    scoring = in_daemon_thread("scoring", score)
    try:
        server.run()
    finally:
        stop.set()
        futures.wait([scoring], _CLOSING_SECONDS)
    if scoring.done():
        scoring.result()


class _GivingWay(decode.Printer):
    """Holds a scorer back between its batches, while the server has requests under way."""

    def __init__(self, server: "Server") -> None:
        super().__init__()
        self.has_scored = False
        self._server = server
        self._resumed_at = time.monotonic()

    def progress(self, label: str, step: int, examples: float, expected: float) -> None:
        now = time.monotonic()
        patience = min((now - self._resumed_at) * _WAIT_PER_SECOND_SCORED, _LONGEST_WAIT_SECONDS)
        while self._server.is_busy and time.monotonic() < now + patience:
            time.sleep(_POLL_SECONDS)
        self._resumed_at = time.monotonic()

    def scored(self, label: str, score: "Score") -> None:
        self.has_scored = True
        super().scored(label, score)
