"""`alert`, `rollup` and `rule`."""

import time
from typing import Annotated, Any

import typer

from metric_broker.cli.arguments import Start, Until, parse_duration_option, parse_x
from metric_broker.cli.client_options import AsJson, Domain, Key, Url, create_client
from metric_broker.cli.output import format_selector, print_json, print_table
from metric_broker.model.errors import BadRequestError, quote_value

commands = typer.Typer()
alerts = typer.Typer(no_args_is_help=True, help="Be notified when a value crosses a limit, or a sensor goes silent.")
rules = typer.Typer(no_args_is_help=True, help="List and remove rules, and record any expression.")
commands.add_typer(alerts, name="alert")
commands.add_typer(rules, name="rule")

Notify = Annotated[list[str] | None, typer.Option("--notify", metavar="CHANNEL", help="A channel. May be repeated.")]
Labels = Annotated[
    list[str] | None, typer.Option("--label", metavar="NAME=VALUE", help="Adds a label. May be repeated.")
]
OutputGroups = Annotated[str, typer.Option("--groups", help="The Groups in which the results get Tags: 0F00-0FFF.")]
Every = Annotated[str, typer.Option("--every", metavar="SPAN", help="The interval between evaluations.")]
FirstStep = Annotated[str | None, typer.Option("--from", metavar="TIME", help="The first step.")]
RuleFilter = Annotated[str | None, typer.Argument(metavar="[RULE]", help="Only this rule's.")]

_ROLLUP_FUNCTIONS = {
    "min": "min_over_time",
    "mean": "avg_over_time",
    "max": "max_over_time",
    "count": "count_over_time",
}


def _parse_labels(texts: list[str] | None) -> dict[str, str]:
    for text in texts or []:
        if "=" not in text:
            raise BadRequestError(f"--label ({quote_value(text)}) must be NAME=VALUE")
    return dict(text.split("=", 1) for text in texts or [])


def _parse_time(text: str | None, option: str) -> Any:
    return None if text is None else parse_x(text, option)


def _print_rules(entries: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print_json({"rules": entries})
        return
    fields = ("name", "kind", "expr", "every", "for", "silent_for", "metric", "muted_until", "health", "last_error")
    shown = [field for field in fields if field == "name" or any(entry[field] for entry in entries)]
    print_table(shown, [[entry[field] for field in shown] for entry in entries])


def _format_alert_labels(entry: dict[str, Any]) -> str | None:
    return format_selector({"labels": {name: value for name, value in entry["labels"].items() if name != "alertname"}})


@alerts.command(
    "add", epilog="Example: metric-broker alert add hot 'boiler_temp{site=\"A\"} > 80' --for 5m --notify ops"
)
def add_alert(
    name: str,
    expr: Annotated[str, typer.Argument(help="A PromQL expression; with --silent-for, a selector.")],
    for_: Annotated[
        str | None, typer.Option("--for", metavar="SPAN", help="Fire only once it has held so long.")
    ] = None,
    silent_for: Annotated[
        str | None, typer.Option(metavar="SPAN", help="Fire for each series that has had no point for so long.")
    ] = None,
    keep_firing_for: Annotated[
        str | None, typer.Option(metavar="SPAN", help="Resolve only once it has not held for so long.")
    ] = None,
    notify: Notify = None,
    summary: Annotated[
        str | None, typer.Option(help="Text, which may hold {{ $labels.site }} and {{ $value }}.")
    ] = None,
    labels: Labels = None,
    every: Every = "10s",
    as_json: AsJson = False,
    url: Url = None,
    domain: Domain = None,
    key: Key = None,
) -> None:
    """Create an alert rule, or replace one."""
    timing = {"for_": for_, "silent_for": silent_for, "keep_firing_for": keep_firing_for, "every": every}
    with create_client(url, domain, key) as client:
        rule = client.set_rule(
            name, kind="alert", expr=expr, notify=notify, summary=summary, labels=_parse_labels(labels), **timing
        )
    _print_rules([rule], as_json)


@alerts.command("list", epilog="Example: metric-broker alert list")
def list_alerts(
    rule: RuleFilter = None, as_json: AsJson = False, url: Url = None, domain: Domain = None, key: Key = None
) -> None:
    """List the pending and firing alerts. `rule list` shows the rules."""
    with create_client(url, domain, key) as client:
        entries = client.list_alerts(rule)
    if as_json:
        print_json({"alerts": entries})
        return
    rows = [
        (entry["rule"], entry["state"], entry["since"], entry["value"], _format_alert_labels(entry))
        for entry in entries
    ]
    print_table(("rule", "state", "since", "value", "labels"), rows)


@alerts.command("history", epilog="Example: metric-broker alert history hot --from -1d")
def list_alert_history(
    rule: RuleFilter = None,
    start: Start = None,
    until: Until = None,
    limit: Annotated[int, typer.Option(min=1, help="The most transitions to list.")] = 100,
    as_json: AsJson = False,
    url: Url = None,
    domain: Domain = None,
    key: Key = None,
) -> None:
    """List when alerts fired and resolved, newest first."""
    bounds = _parse_time(start, "--from"), _parse_time(until, "--until")
    with create_client(url, domain, key) as client:
        entries = client.list_alert_history(rule, *bounds, limit=limit)
    if as_json:
        print_json({"transitions": entries})
        return
    rows = [
        (entry["at"], entry["rule"], entry["state"], entry["value"], _format_alert_labels(entry)) for entry in entries
    ]
    print_table(("at", "rule", "state", "value", "labels"), rows)


@alerts.command("mute", epilog="Example: metric-broker alert mute hot --for 2h")
def mute_alert(
    name: str,
    duration: Annotated[str, typer.Option("--for", metavar="SPAN", help="How long. 0s ends a mute.")],
    as_json: AsJson = False,
    url: Url = None,
    domain: Domain = None,
    key: Key = None,
) -> None:
    """Hold a rule's notifications. Its alerts still show."""
    duration_ns = parse_duration_option(duration, "--for")
    with create_client(url, domain, key) as client:
        client.get_rule(name)  # PUT would take an unknown name for a new rule
        rule = client.set_rule(name, muted_until=time.time_ns() + duration_ns if duration_ns else None)
    _print_rules([rule], as_json)


@alerts.command("remove", epilog="Example: metric-broker alert remove hot")
@rules.command("remove", epilog="Example: metric-broker rule remove boiler_temp:1h:min")
def remove_rules(names: list[str], url: Url = None, domain: Domain = None, key: Key = None) -> None:
    """Delete rules. Their alerts resolve, and the points that they recorded stay."""
    with create_client(url, domain, key) as client:
        for name in names:
            client.delete_rule(name)


@rules.command("list", epilog="Example: metric-broker rule list")
def list_rules(as_json: AsJson = False, url: Url = None, domain: Domain = None, key: Key = None) -> None:
    """List the alert and recording rules, with their health."""
    with create_client(url, domain, key) as client:
        _print_rules(client.list_rules(), as_json)


@rules.command(
    "record", epilog="Example: metric-broker rule record site:power 'sum by (site) (power)' --every 1m --groups 0F00"
)
def record_expression(
    metric: Annotated[str, typer.Argument(help="The metric of the results, and the rule's name.")],
    expr: Annotated[str, typer.Argument(help="A PromQL expression.")],
    every: Every,
    groups: OutputGroups,
    start: FirstStep = None,
    labels: Labels = None,
    notify: Notify = None,
    as_json: AsJson = False,
    url: Url = None,
    domain: Domain = None,
    key: Key = None,
) -> None:
    """Create a recording rule, or replace one. By default it starts now."""
    fields = {"metric": metric, "expr": expr, "every": every, "groups": groups, "labels": _parse_labels(labels)}
    with create_client(url, domain, key) as client:
        rule = client.set_rule(metric, kind="record", start=_parse_time(start, "--from"), notify=notify, **fields)
    _print_rules([rule], as_json)


@commands.command(epilog="Example: metric-broker rollup boiler_temp --every 1h --groups 0F00-0FFF")
def rollup(
    selector: Annotated[str, typer.Argument(help="""A selector, such as 'boiler_temp{site="A"}'.""")],
    every: Every,
    groups: OutputGroups,
    start: FirstStep = None,
    name: Annotated[str | None, typer.Option(help="Goes before :EVERY:min. By default, the selector's metric.")] = None,
    notify: Notify = None,
    as_json: AsJson = False,
    url: Url = None,
    domain: Domain = None,
    key: Key = None,
) -> None:
    """Record the min, mean, max and count of each interval, as METRIC:EVERY:min and so on.

    By default the first step is that of the oldest stored point.
    """
    with create_client(url, domain, key) as client:
        series = [entry for entry in client.series(selector) if isinstance(entry["first_x"], str)]
        metrics = {entry["metric"] for entry in series}
        if not (prefix := name or (metrics.pop() if len(metrics) == 1 else None) or _get_leading_metric(selector)):
            raise BadRequestError(f"The selector ({quote_value(selector)}) has no single metric: give --name")
        first_step = _parse_time(start, "--from") or min((entry["first_x"] for entry in series), default=None)
        existing = {rule["name"]: rule["expr"] for rule in client.list_rules()}
        definitions = {
            f"{prefix}:{every}:{statistic}": f"{function}({selector}[{every}])"
            for statistic, function in _ROLLUP_FUNCTIONS.items()
        }
        for metric, expr in definitions.items():
            if existing.get(metric, expr) != expr:
                raise BadRequestError(
                    f"The rule {metric} exists with the expression {existing[metric]}: remove it, or give --name"
                )
        fields = {"kind": "record", "every": every, "groups": groups, "start": first_step, "notify": notify}
        entries = [client.set_rule(metric, metric=metric, expr=expr, **fields) for metric, expr in definitions.items()]
    _print_rules(entries, as_json)


def _get_leading_metric(selector: str) -> str | None:
    metric = selector.partition("{")[0].strip()
    return None if metric == "metric" else metric
