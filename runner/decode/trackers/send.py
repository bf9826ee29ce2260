"""`python send.py TRACKER`: sends the scores on standard input, and exits with 0 once they are in.

The input has the run's `id` and `name`, and `points`, each a step and its metrics. Where the scores
go is left to each library's own environment variables.
"""

import json
import os
import re
import sys
import time
from collections.abc import Mapping, Sequence

Points = Sequence[tuple[int, Mapping[str, float]]]

_ID_TAG = "tpu_decoder_id"
_STEP = "checkpoint_step"


def to_mlflow(id: str, name: str, points: Points) -> None:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    run_id = os.environ.get("MLFLOW_RUN_ID")
    if not run_id:
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID")
        named = None if experiment else os.environ.get("MLFLOW_EXPERIMENT_NAME", "Default")
        experiment = mlflow.set_experiment(named, experiment).experiment_id
        known = mlflow.MlflowClient().search_runs([experiment], f"tags.{_ID_TAG} = '{id}'")
        run_id = known[0].info.run_id if known else None
    is_ours = "MLFLOW_RUN_ID" not in os.environ
    client, now = mlflow.MlflowClient(), int(time.time() * 1000)
    run_id = run_id or client.create_run(experiment, None, {_ID_TAG: id}, name).info.run_id
    metrics = [
        # MLflow refuses most punctuation in a name.
        mlflow.entities.Metric(re.sub(r"[^\w\-. /]", "_", tag.replace("@", "_at_")), v, now, step)
        for step, values in points
        for tag, v in values.items()
    ]
    client.log_batch(run_id, metrics, synchronous=True)
    if is_ours:
        client.set_terminated(run_id)


def to_wandb(id: str, name: str, points: Points) -> None:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    # W&B lets only one process write to a run, so this must not be the trainer's.
    settings = wandb.Settings(console="off", disable_git=True, save_code=False, silent=True)
    with wandb.init(id=id, name=name, job_type="eval", resume="allow", settings=settings) as run:
        # W&B's own step only rises, but checkpoints are not always scored in order.
        run.define_metric("*", step_metric=_STEP)
        for step, values in points:
            run.log({**values, _STEP: step})


if __name__ == "__main__":
    {"mlflow": to_mlflow, "wandb": to_wandb}[sys.argv[1]](**json.load(sys.stdin))
