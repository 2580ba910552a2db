"""The results as Markdown, as JSON and as a plot."""

import json
import platform
import re
import subprocess
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import psutil

from benchmarks.rows import Row, Target, Times
from metric_broker import __version__

COLUMNS = ("Work", "Ours", "Peer", "Ratio", "Must", "Aim", "Result", "Notes")
VERSION_COMMANDS = {
    "NATS": ["nats-server", "--version"],
    # Debian's build of VictoriaMetrics prints no version of its own.
    "VictoriaMetrics": ["dpkg-query", "--show", "victoria-metrics"],
    "Mosquitto": ["dpkg-query", "--show", "mosquitto"],
    "InfluxDB": ["influxd", "version"],
}


@dataclass
class Outcome:
    """A scenario's rows. Rows yielded before a failure were verified, and are kept."""

    scenario: str
    rows: list[Row] = field(default_factory=list)
    failure: str | None = None


def select_median(runs: Sequence[Outcome]) -> Outcome:
    """Take each row from the run with its median ratio, or the worse of the middle two. A failure is never hidden."""
    if failed := [run for run in runs if run.failure]:
        return failed[0]
    matching_rows = zip(*(run.rows for run in runs), strict=True)
    rows = [sorted(candidates, key=lambda row: row.score)[(len(candidates) - 1) // 2] for candidates in matching_rows]
    return Outcome(runs[0].scenario, rows)


def describe_setting(scale: float, runs: int) -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = model[1] if model else platform.machine()
    memory = psutil.virtual_memory().total / 2**30
    return {
        "Hardware": f"{processor}, {psutil.cpu_count()} cores, {memory:.0f} GiB, Linux {platform.release()}",
        "Metric Broker": f"{__version__} on Python {platform.python_version()}",
        **{name: _read_version(command) for name, command in VERSION_COMMANDS.items()},
        "Scale": f"{scale:g}" + ("" if scale == 1 else " (the targets are set for scale 1)"),
        "Runs": str(runs),
    }


def _read_version(command: list[str]) -> str:
    try:
        output = subprocess.run(command, capture_output=True, text=True).stdout
    except FileNotFoundError:
        return "unknown"
    version = re.search(r"\d+\.\d+\.\d+", output)
    return version[0] if version else "unknown"


def format_markdown(outcomes: list[Outcome], setting: dict[str, str]) -> str:
    lines = [format_table_line(*COLUMNS), "|---" * len(COLUMNS) + "|"]
    for outcome in outcomes:
        lines += [format_row(row) for row in outcome.rows]
        if outcome.failure:
            lines.append(format_table_line(outcome.scenario, "", "", "", "", "", "failed", outcome.failure))
    lines += ["", "A ratio above 1 is in our favour. Each server has one core, and the load another.", ""]
    return "\n".join(lines + [f"- {name}: {value}" for name, value in setting.items()])


def format_row(row: Row) -> str:
    peer = "" if row.peer is None else f"{row.unit.format(row.peer)} ({row.peer_name})"
    ratio = "" if row.ratio is None else f"{row.ratio:.2f}×"
    targets = (_format_target(row, row.must), _format_target(row, row.aim))
    return format_table_line(row.work, row.unit.format(row.broker), peer, ratio, *targets, row.target_summary, row.note)


def format_table_line(*cells: str) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"


def _format_target(row: Row, target: Target | None) -> str:
    if target is None:
        return ""
    return f"{target.ratio:g}×" if isinstance(target, Times) else row.unit.format(target.value)


def save_json(outcomes: list[Outcome], setting: dict[str, str], path: Path) -> None:
    rows = [
        asdict(row)
        | {
            "scenario": outcome.scenario,
            "unit": row.unit.value.strip(),
            "ratio": row.ratio,
            "result": row.target_summary,
        }
        for outcome in outcomes
        for row in outcome.rows
    ]
    failures = {outcome.scenario: outcome.failure for outcome in outcomes if outcome.failure}
    path.write_text(json.dumps({"setting": setting, "rows": rows, "failures": failures}, indent=2) + "\n")


def save_plot(outcomes: list[Outcome], path: Path) -> None:
    """Draw a bar for each row with a peer, growing to the right of 1× where we win and to the left where it does."""
    import matplotlib  # Slow to import, and seldom needed.
    from matplotlib.figure import Figure

    matplotlib.rcParams["svg.fonttype"] = "none"

    bars = [(f"{row.work} ({row.peer_name})", row.ratio) for outcome in outcomes for row in outcome.rows if row.ratio]
    figure = Figure(figsize=(12, 1 + 0.25 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for index, (_, ratio) in enumerate(bars):
        bar = axes.barh(index, ratio - 1, left=1, color="tab:blue" if ratio >= 1 else "tab:orange")
        axes.bar_label(bar, [f"{ratio:.2f}×"], padding=3, fontsize=8)
    axes.set_yticks(range(len(bars)), [label for label, _ in bars], fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="times better than the peer")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    figure.savefig(path)
