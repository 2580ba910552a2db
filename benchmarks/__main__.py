"""Runs scenarios and prints one table. Progress goes to standard error."""

import argparse
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks import report
from benchmarks.bench import Bench
from benchmarks.scenarios import Scenario, find_scenarios


def parse_arguments(scenarios: dict[str, Scenario]) -> argparse.Namespace:
    listing = [
        f"  {name:22}{'' if candidate.by_default else '(opt-in) '}{candidate.summary}"
        for name, candidate in scenarios.items()
    ]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Measures Metric Broker beside NATS, VictoriaMetrics and InfluxDB, all started on loopback.",
        epilog="scenarios:\n" + "\n".join(listing),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="SCENARIO", help="a name, or a family such as `shape-`")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of points (default: 1)")
    parser.add_argument("--repeat", type=int, default=1, metavar="N", help="reports each row's median of N runs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="saves the rows")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="saves a plot of the ratios, as SVG or PNG")
    parser.add_argument("--directory", type=Path, help="on the disk to measure (default: the temporary directory)")
    arguments = parser.parse_args()
    if not (arguments.scale > 0 and arguments.repeat > 0):
        parser.error("--scale and --repeat must be above 0")
    arguments.selected = (
        [] if arguments.names else [candidate for candidate in scenarios.values() if candidate.by_default]
    )
    for requested in arguments.names:
        family = [
            candidate for name, candidate in scenarios.items() if requested.endswith("-") and name.startswith(requested)
        ]
        if not family and requested not in scenarios:
            parser.error(f"no scenario is named {requested}; choose from {', '.join(scenarios)}")
        arguments.selected += family or [scenarios[requested]]
    return arguments


def run_scenario(scenario: Scenario, bench: Bench) -> report.Outcome:
    outcome = report.Outcome(scenario.name)
    started = time.monotonic()
    try:
        for row in scenario.measure(bench):
            outcome.rows.append(row)
            print(report.format_row(row), file=sys.stderr)
    except Exception as error:
        traceback.print_exc()
        outcome.failure = f"{type(error).__name__}: {error}"[:300]
    print(f"{scenario.name} took {time.monotonic() - started:.0f} s", file=sys.stderr)
    return outcome


def main() -> int:
    arguments = parse_arguments(find_scenarios())
    # Unwinding, as on Ctrl-C, stops the servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="metric-broker-bench-", dir=arguments.directory) as directory:
        bench = Bench(arguments.scale, Path(directory))
        rounds = [[run_scenario(scenario, bench) for scenario in arguments.selected] for _ in range(arguments.repeat)]
    outcomes = [report.select_median(runs) for runs in zip(*rounds, strict=True)]
    setting = report.describe_setting(arguments.scale, arguments.repeat)
    print(report.format_markdown(outcomes, setting))
    if arguments.json:
        report.save_json(outcomes, setting, arguments.json)
    if arguments.plot:
        report.save_plot(outcomes, arguments.plot)
    return int(any(outcome.failure for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
