"""Results on standard output, as tables or JSON, and diagnostics on standard error."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from metric_broker.model.errors import BadRequestError


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def format_selector(series: Mapping[str, Any]) -> str | None:
    """Return the selector of a series' metric and labels, or None if it has neither."""
    metric, labels = series.get("metric") or "", series.get("labels") or {}
    matchers = [f"{name if _is_plain_name(name) else _quote(name)}={_quote(value)}" for name, value in labels.items()]
    if metric and not _is_plain_name(metric):
        metric, matchers = "", [_quote(metric), *matchers]
    return f"{metric}{{{','.join(matchers)}}}" if matchers else metric or None


def _is_plain_name(name: str) -> bool:
    return name.isascii() and name.isidentifier()


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def confirm_or_abort(prompt: str) -> None:
    print(f"{_escape_controls(prompt)} [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise BadRequestError("Not confirmed, so nothing was changed. --yes skips the prompt")


@contextmanager
def show_progress(title: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Show a progress bar on standard error, if that is a terminal. Yield the function that advances it."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(title, total=total)
        yield lambda amount: progress.advance(task, amount)


def print_diagnostic(text: str) -> None:
    print(_escape_controls(text), file=sys.stderr, flush=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns. Cells are never wrapped or truncated, so that they can be copied and searched."""
    from rich.cells import cell_len
    from rich.console import Console

    lines = [list(headers), *([_format_cell(value) for value in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    heading, *body = (
        "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)).rstrip()
        for line in lines
    )
    Console().out(heading, style="bold", highlight=False)
    print(*body, sep="\n", flush=True)


def _format_cell(value: object) -> str:
    if value is None:
        return "-"
    return _escape_controls(json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else str(value))


def _escape_controls(text: str) -> str:
    """Escape control characters: names come from other users, and could hold terminal escape sequences."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
