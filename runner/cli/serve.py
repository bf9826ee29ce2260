"""decoder serve --ckpt_dir DIR | --saved_model DIR | --hub_model NAME | --model_config_file FILE

Answers TensorFlow Serving's and KServe's requests, over REST and gRPC, and for a language model
OpenAI's. It follows the run: each new checkpoint is checked and warmed, and then takes the traffic
without a pause. With --examples it also scores each checkpoint, and takes the decoder's flags.
"""

import gc
import math
import os
import sys
from collections.abc import Sequence

from absl.flags import FlagValues

from heartbeat.errors import BadInputError, excerpt
from predictor.batching import BatchSettings
from predictor.models.open import needs_tensorflow
from runner.cli import (
    engine_options,
    hosts,
    language_options,
    options,
    prompt_options,
    serve_and_score,
    serving_options,
)
from runner.serve.config import text_protos
from runner.serve.settings import (
    Limits,
    LogSettings,
    RolloutSettings,
    ServeSettings,
    Tls,
    WireSettings,
)

# By default a thread that is back from the model may wait 5 ms for the interpreter, at every step.
_SWITCH_SECONDS = 0.0005


def define_flags(flags: FlagValues) -> None:
    define = options.Definer(flags)
    define.text("ckpt_dir", "", "A log directory, its train/, one checkpoint, or a model's folder.")
    language_options.define_hub_flag(flags)
    options.define_pattern_flag(flags)
    define.text("inference_graph", "", "A .pbtxt or .pb. By default the run's own, or an export.")
    define.text("saved_model", "", "A SavedModel, or a directory of numbered ones.")
    define.text("model_base_path", "", "Numbered SavedModels, or a run of any layout.")
    define.text("model_config_file", "", "Many models, as TensorFlow Serving's text proto.")
    define.seconds("model_config_file_poll_wait_seconds", 0, "0 reads it once.", zero=True)
    define.text(
        "output_dir", "", "The decoder's, for scores and pins. By default the log directory."
    )
    options.define_model_flags(flags)

    options.define_follow_flags(flags)
    define.texts("version_labels", "latest,best", "The labels to keep a checkpoint loaded for.")
    define.text("best_metric", "", "The metric of the label best, when following something else.")
    define.seconds(
        "file_system_poll_wait_seconds",
        None,
        "Between looks: 0.1, 1 with a config file, or 5 if remote. 0 looks once.",
        zero=True,
    )
    define.switch("enable_model_warmup", True, "Try each checkpoint before it takes traffic.")
    define.text("warmup_file", "", "By default assets.extra/tf_serving_warmup_requests.")
    define.number("canary", 0, "The share of requests that a new version answers while on trial.")
    define.switch("shadow", False, "Try a new version on copies of the requests.")
    define.count("rollout_requests", RolloutSettings.requests, "The least in a trial.", 1)
    define.seconds("rollout_seconds", RolloutSettings.seconds, "The shortest trial.", zero=True)
    define.number("rollout_slowdown", RolloutSettings.slowdown, "How much slower it may be.")

    define.text("model_name", "default", "The model's name in requests.")
    define.count("rest_api_port", 8501, "REST: 0 takes any free port, -1 none.", -1, 65535)
    define.count("port", 8500, "gRPC: 0 takes any free port, -1 none.", -1, 65535)
    define.count("processes", 1, "Processes that read and write requests.", 1, 256)
    define.text("request_log", "", "A prefix for files of requests and their answers.")
    define.number("request_log_rate", 1, "The share of requests to log.")
    options.define_monitor_flags(flags)
    define.text("tls_cert_file", "", "A PEM certificate chain, for TLS on both protocols.")
    define.text("tls_key_file", "", "Its unencrypted PEM key.")
    define.text("tls_client_ca_file", "", "Admit only clients with a certificate from this CA.")
    define.count("rest_api_timeout_in_ms", 30000, "The deadline of a REST request.", 1, 10**9)
    define.count("max_request_bytes", 32 << 20, "The largest body or message.", 1, 2**31 - 1)
    define.count("max_tensor_elements", 8 << 20, "The most elements in a request's tensors.", 1)
    define.switch("enable_serialization_as_tensor_content", False, "Reply in tensor_content.")
    define.seconds("drain_timeout", 30, "Seconds that requests get to finish after SIGTERM.")

    define.switch("enable_batching", True, "Merge requests, where that leaves answers unchanged.")
    define.count("max_batch_size", None, "The most rows to merge: 64, or the last allowed size.", 1)
    define.texts("allowed_batch_sizes", "", "Fill each batch up to one of these rising sizes.")
    define.texts("pad_values", "", "FEED:VALUE pairs, for feeds whose lengths may differ.")
    define.texts("batch_safe", "", "Signatures to merge without comparing with solo runs.")
    define.switch(
        "take_turns",
        None,
        "Start a batch when the event loop is idle. The default on 1 or 2 cores.",
    )
    define.count("num_batch_threads", 4, "The most runs at once.", 1, 1024)
    define.count("max_enqueued_requests", 1024, "Requests beyond this many are refused.", 1)

    options.define_device_flags(flags)
    engine_options.define_engine_flags(flags)
    hosts.define_flags(flags)
    prompt_options.define_prompt_flags(flags)
    language_options.define_language_flags(flags)
    define.count(
        "batch_size",
        None,
        "A language model's prompts at once: 32, what an accelerator holds, or a beam search's.",
        1,
    )
    serving_options.define_flags(flags)
    serve_and_score.define_flags(flags)


def run(flags: FlagValues, rest: Sequence[str]) -> int:
    return serve(flags, serve_settings(flags))


def serve(flags: FlagValues, settings: ServeSettings) -> int:
    settings, scoring = serve_and_score.joined(flags, settings)
    serving_options.apply(flags)
    if settings.model_config_file:
        # Each session then has its own threads for arithmetic, and waits behind no other model.
        os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "true")
    sys.setswitchinterval(_SWITCH_SECONDS)
    with options.daemon(flags, "serve", needs_tensorflow(settings.ckpt_dir)) as daemon:
        from runner.serve.server import Server

        server = Server(settings, daemon.monitor, daemon.stop, daemon.endpoints, _freeze_objects)
        if scoring:
            serve_and_score.run(server, scoring, daemon.stop)
        else:
            server.run()
    return 0


def _freeze_objects() -> None:
    """A full garbage collection would walk all of TensorFlow's objects while requests wait."""
    gc.collect()
    gc.freeze()


def serve_settings(flags: FlagValues) -> ServeSettings:
    has_config = bool(flags.model_config_file)
    batching, pads_all = _batching(flags), False
    if flags.batching_parameters_file and flags.enable_batching:
        batching, pads_all = text_protos.batching(flags.batching_parameters_file, batching)
    poll = flags.file_system_poll_wait_seconds
    return ServeSettings(
        ckpt_dir=language_options.model_directory(flags),
        hub_model=flags.hub_model,
        language=language_options.language_settings(flags),
        saved_model=flags.saved_model,
        # TensorFlow Serving's image always passes it, and a config file overrides it.
        base_path="" if has_config else flags.model_base_path,
        model_config_file=flags.model_config_file,
        config_poll_seconds=flags.model_config_file_poll_wait_seconds,
        allows_unavailable_labels=flags.allow_version_labels_for_unavailable_models,
        checkpoint_pattern=flags.checkpoint_pattern,
        inference_graph=flags.inference_graph,
        output_dir=flags.output_dir,
        model=options.model_spec(flags),
        policy=options.policy(flags),
        labels=tuple(flags.version_labels),
        model_name=flags.model_name,
        wire=_wire(flags),
        batching=batching,
        pads_all=pads_all,
        has_per_model_batching=flags.enable_batching and flags.enable_per_model_batching_parameters,
        rollout=RolloutSettings(
            *(flags.canary, flags.shadow),
            *(flags.rollout_requests, flags.rollout_seconds, flags.rollout_slowdown),
        ),
        request_log=LogSettings(flags.request_log, flags.request_log_rate)
        if flags.request_log
        else None,
        saved_model_tags=tuple(flags.saved_model_tags),
        checks_methods=flags.enable_signature_method_name_check,
        retries=serving_options.retries(flags),
        load_threads=flags.num_load_threads or ServeSettings.load_threads,
        pad_values=dict(map(_pad_value, flags.pad_values)),
        batch_safe=tuple(flags.batch_safe),
        take_turns=flags.take_turns,
        warm_up=flags.enable_model_warmup,
        warmup_file=flags.warmup_file,
        poll_interval=math.inf if poll == 0 else poll,
        drain_timeout=flags.drain_timeout,
        prompts=prompt_options.prompt_settings(flags),
        batch_size=flags.batch_size,
        engine=engine_options.engine_settings(flags),
        session=options.session_settings(flags),
        startup=options.startup_settings(flags),
    )


def _wire(flags: FlagValues) -> WireSettings:
    tls = None
    if flags.tls_cert_file or flags.tls_key_file or flags.tls_client_ca_file:
        options.require(flags, "tls_cert_file", "tls_key_file")
        tls = Tls(flags.tls_cert_file, flags.tls_key_file, flags.tls_client_ca_file)
    metrics_path = WireSettings.metrics_path
    if flags.monitoring_config_file:
        metrics_path = text_protos.metrics_path(flags.monitoring_config_file, metrics_path)
    token = options.token(flags)
    return WireSettings(
        host=flags.host,
        rest_port=None if flags.rest_api_port < 0 else flags.rest_api_port,
        grpc_port=None if flags.port < 0 else flags.port,
        token=token,
        origin_policy=options.origin_policy(flags, token is not None),
        tls=tls,
        limits=Limits(
            flags.max_request_bytes, flags.max_tensor_elements, flags.rest_api_timeout_in_ms / 1000
        ),
        tensor_content=flags.enable_serialization_as_tensor_content,
        grpc_socket=flags.grpc_socket_path,
        grpc_pems=text_protos.pems(flags.ssl_config_file) if flags.ssl_config_file else None,
        grpc_options=serving_options.channel_arguments(flags),
        cors=flags.rest_api_enable_cors_support,
        metrics_path=metrics_path,
        processes=flags.processes,
    )


def _batching(flags: FlagValues) -> BatchSettings:
    try:
        sizes = tuple(map(int, flags.allowed_batch_sizes))
    except ValueError as error:
        raise BadInputError(f"--allowed_batch_sizes must be whole numbers: {error}") from error
    most = flags.max_batch_size or max(sizes, default=BatchSettings.max_batch_size)
    return BatchSettings(
        max_batch_size=most if flags.enable_batching else 1,
        allowed_batch_sizes=sizes if flags.enable_batching else (),
        max_queued_requests=flags.max_enqueued_requests,
        threads=flags.num_batch_threads,
    )


def _pad_value(pair: str) -> tuple[str, str]:
    name, colon, text = pair.rpartition(":")
    if not (name and colon):
        raise BadInputError(f"--pad_values takes FEED:VALUE pairs, not '{excerpt(pair)}'")
    return name, text
