"""Writes configs/grafana/dashboard.json: `python tools/dashboard.py`."""

import json
from collections.abc import Iterator
from pathlib import Path

from grafanalib import core as grafana

PATH = Path(__file__).resolve().parent.parent / "configs" / "grafana" / "dashboard.json"

SOURCE = "${datasource}"
CHOSEN = 'job=~"$job", instance=~"$instance"'
GRID_WIDTH = 24
ROUTES = "chat|completions|responses|embeddings|rerank|transcriptions|translations|(de)?tokenize"
# A server of several models puts the model's name first.
OF_A_ROUTE = f'subgraph=~"(.*/)?({ROUTES})"'


def series(name: str, *matchers: str) -> str:
    return f"{name}{{{', '.join([CHOSEN, *matchers])}}}"


def rate(name: str, by: str, *matchers: str) -> str:
    return f"sum by ({by}) (rate({series(name, *matchers)}[$__rate_interval]))"


def quantiles(histogram: str, by: str, *matchers: str) -> dict[str, str]:
    buckets = rate(f"{histogram}_bucket", f"{by}, le", *matchers)
    return {
        f"{{{{{by}}}}} p{share}": f"histogram_quantile(0.{share}, {buckets})" for share in (50, 99)
    }


def targets(queries: dict[str, str], **options: object) -> list[grafana.Target]:
    return [
        grafana.Target(
            expr=query, legendFormat=legend, refId=chr(ord("A") + i), intervalFactor=1, **options
        )
        for i, (legend, query) in enumerate(queries.items())
    ]


def graph(title: str, about: str, unit: str, queries: dict[str, str]) -> grafana.TimeSeries:
    return grafana.TimeSeries(
        title=title,
        description=about,
        dataSource=SOURCE,
        targets=targets(queries),
        unit=unit,
        tooltipMode="multi",
        # Durations here span microseconds to hours.
        scaleDistributionType="log" if unit == "s" else "linear",
        scaleDistributionLog=10,
    )


def stat(title: str, query: str, is_a_count_of_trouble: bool = False) -> grafana.Stat:
    steps = [{"color": "green" if is_a_count_of_trouble else "text", "value": None}]
    steps += [{"color": "red", "value": 1}] * is_a_count_of_trouble
    return grafana.Stat(
        title=title,
        dataSource=SOURCE,
        targets=targets({title: query}, instant=True),
        reduceCalc="lastNotNull",
        graphMode="none",
        format="locale",
        extraJson={
            "fieldConfig": {
                "defaults": {
                    "color": {"mode": "thresholds"},
                    "thresholds": {"mode": "absolute", "steps": steps},
                }
            }
        },
    )


def rows() -> dict[str, list[grafana.Panel]]:
    def by_instance(name: str) -> dict[str, str]:
        return {"{{instance}}": series(name)}

    def increase(name: str) -> str:
        return f"increase({series(name)}[$__rate_interval])"

    requests, phases = "decoder_request_latency_seconds", "decoder_phase_duration_seconds"
    return {
        "Now": [
            stat("Unhealthy", f"sum(1 - {series('decoder_healthy')})", True),
            stat("Not ready", f"sum(1 - {series('decoder_ready')})", True),
            stat("Rejected checkpoints", f"sum({series('decoder_checkpoints_rejected')})", True),
            stat("Waiting checkpoints", f"sum({series('decoder_checkpoints_waiting')})"),
            stat("Steps behind", f"max({series('decoder_checkpoint_lag_steps')})"),
            stat("Served step", f"max({series('decoder_served_step')})"),
        ],
        "Device": [
            graph(
                "Heartbeat latency",
                "One op on every task of the device.",
                "s",
                quantiles("decoder_heartbeat_latency_seconds", "instance"),
            ),
            graph(
                "Losses",
                "Heartbeats that failed, and attempts to reopen the session.",
                "short",
                {
                    "{{instance}} failures": increase("decoder_heartbeat_failures_total"),
                    "{{instance}} rebuilds": increase("decoder_session_rebuilds_total"),
                },
            ),
            graph(
                "Memory",
                "Resident on the host.",
                "bytes",
                by_instance("process_resident_memory_bytes"),
            ),
        ],
        "Request latency": [
            graph(
                "Whole request",
                "Of those that succeeded.",
                "s",
                quantiles(requests, "subgraph", 'status="OK"'),
            ),
            graph(
                "Queue",
                "Waiting for a batch to start. It rises first under overload.",
                "s",
                quantiles("decoder_request_queue_seconds", "subgraph"),
            ),
            graph(
                "Compute",
                "Running in a batch.",
                "s",
                quantiles("decoder_request_compute_seconds", "subgraph"),
            ),
        ],
        "Traffic": [
            graph(
                "Requests",
                "By status.",
                "reqps",
                {"{{subgraph}} {{status}}": rate(f"{requests}_count", "subgraph, status")},
            ),
            graph(
                "Batch size",
                "The mean number of rows in a run.",
                "short",
                {
                    "{{subgraph}}": f"{rate('decoder_batch_size_sum', 'subgraph')}"
                    f" / {rate('decoder_batch_size_count', 'subgraph')}"
                },
            ),
            graph(
                "Model call",
                "One run of the model, by a server or by a Predictor in your own program.",
                "s",
                quantiles("decoder_predict_latency_seconds", "subgraph"),
            ),
        ],
        "Models": [
            graph(
                "Version of each model",
                "What answers a request that names none.",
                "none",
                {"{{model}}": f"max by (model) ({series('decoder_model_step')})"},
            ),
            graph(
                "Refused config",
                "1 while a server goes by an older config than its file's.",
                "short",
                by_instance("decoder_config_refused"),
            ),
        ],
        "OpenAI's routes": [
            graph(
                "Latency of each route",
                "Of the requests that succeeded. A stream counts until its end.",
                "s",
                quantiles(requests, "subgraph", OF_A_ROUTE, 'status="OK"'),
            ),
            graph(
                "Requests to each route",
                "By status.",
                "reqps",
                {
                    "{{subgraph}} {{status}}": rate(
                        f"{requests}_count", "subgraph, status", OF_A_ROUTE
                    )
                },
            ),
        ],
        "Language model latency": [
            graph(
                "Time to first token",
                "From a request's arrival, with its wait and the reading of its prompt.",
                "s",
                quantiles("decoder_time_to_first_token_seconds", "instance"),
            ),
            graph(
                "Time between tokens",
                "Within one stream. The slow ones have a chunk of another's prompt between them.",
                "s",
                quantiles("decoder_time_between_tokens_seconds", "instance"),
            ),
        ],
        "Language model load": [
            graph(
                "Tokens",
                "Each second. Reused ones are among the prompts', and accepted among the drafted.",
                "short",
                {"{{kind}}": rate("decoder_tokens_total", "kind")},
            ),
            graph(
                "Streams",
                "Those that wait have no place in the batch, or no room in the cache.",
                "short",
                {"{{state}}": f"sum by (state) ({series('decoder_streams')})"},
            ),
            graph(
                "Cache",
                "Blocks of 64 tokens. Kept ones hold prefixes, until their room is needed.",
                "short",
                {"{{state}}": f"sum by (state) ({series('decoder_cache_blocks')})"},
            ),
        ],
        "Checkpoints": [
            graph(
                "Scores",
                "Of the newest scored checkpoint.",
                "none",
                {
                    "{{dataset}} {{metric}}": series(
                        "decoder_score", 'metric!~"examples/sec|total_samples|num_samples_in_batch"'
                    )
                },
            ),
            graph(
                "Steps behind the trainer",
                "The newest step on disk, less the newest scored or the served one.",
                "short",
                by_instance("decoder_checkpoint_lag_steps"),
            ),
            graph(
                "Checkpoints handled",
                "Since the process started.",
                "short",
                {
                    "{{outcome}}": f"sum by (outcome) ({series('decoder_checkpoints_total')})",
                    "swapped in": f"sum({series('decoder_swaps_total')})",
                },
            ),
        ],
        "Phases": [
            graph(
                "Mean duration",
                "Since the process started, so that a compile that happened once still shows.",
                "s",
                {
                    "{{phase}}": f"sum by (phase) ({series(f'{phases}_sum')})"
                    f" / sum by (phase) ({series(f'{phases}_count')})"
                },
            ),
            graph(
                "Share of the time",
                "Phases nest and overlap, so these can add up to more than 100%.",
                "percentunit",
                {"{{phase}}": rate(f"{phases}_sum", "phase")},
            ),
            graph(
                "Examples decoded",
                "Counted when a checkpoint's score is published.",
                "cps",
                {"{{dataset}}": rate("decoder_examples_total", "dataset")},
            ),
        ],
    }


def panels() -> Iterator[grafana.Panel]:
    top = 0
    for title, row in rows().items():
        yield grafana.RowPanel(title=title, gridPos=grafana.GridPos(1, GRID_WIDTH, 0, top))
        width, height = GRID_WIDTH // len(row), 4 if isinstance(row[0], grafana.Stat) else 8
        for place, panel in enumerate(row):
            panel.gridPos = grafana.GridPos(height, width, place * width, top + 1)
            yield panel
        top += 1 + height


def variable(label: str, of: str) -> grafana.Template:
    return grafana.Template(
        name=label,
        query=f"label_values({of}, {label})",
        dataSource=SOURCE,
        includeAll=True,
        multi=True,
        default="$__all",
        refresh=grafana.REFRESH_ON_TIME_RANGE_CHANGE,
    )


def dashboard_json() -> str:
    variables = [
        grafana.Template(name="datasource", type="datasource", query="prometheus"),
        variable("job", "decoder_build_info"),
        variable("instance", 'decoder_build_info{job=~"$job"}'),
    ]
    dashboard = grafana.Dashboard(
        title="Decoder",
        uid="tpu-decoder",
        description="Generated by tools/dashboard.py.",
        timezone="browser",
        graphTooltip=grafana.GRAPH_TOOLTIP_MODE_SHARED_CROSSHAIR,
        templating=grafana.Templating(variables),
        panels=list(panels()),
    ).auto_panel_ids()
    text = json.dumps(dashboard, default=lambda part: part.to_json_data(), indent=1, sort_keys=True)
    return text + "\n"


if __name__ == "__main__":
    PATH.write_text(dashboard_json())
