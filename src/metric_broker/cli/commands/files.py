"""`import` and `export`. `tabular` loads NumPy and Arrow, so the commands import it late."""

import atexit
import gc
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from metric_broker.cli.arguments import OptionalSelection, Start, Tags, TimeZone, Until, parse_bounds
from metric_broker.cli.client_options import AsJson, Domain, Key, Url, create_client
from metric_broker.cli.output import print_diagnostic, print_json, print_table, show_progress
from metric_broker.model.errors import BadRequestError
from metric_broker.model.limits import MIB
from metric_broker.model.plurals import format_count
from metric_broker.tabular.options import DecimalMark, ImportOptions, RepeatedHour

if TYPE_CHECKING:
    from metric_broker.tabular.importer import ImportReport

commands = typer.Typer()


class FileFormat(StrEnum):
    CSV = "csv"
    PARQUET = "parquet"


def _build_column_option(name: str, text: str) -> Any:
    return typer.Option(name, metavar="COLUMN", help=f"{text} A name, or a number from 1. May be repeated.")


def _build_reading_option(name: str, text: str, **more: Any) -> Any:
    return typer.Option(name, help=text, rich_help_panel="Reading the file", **more)


_MAX_TABLE_ROWS = 1000
_OBJECTS_PER_COLLECTION = 200_000
_RETAINED_HEAP_BYTES = 128 * MIB
_TIME_FORMATS = (
    "day-first, month-first, year-first, compact, epoch-s, epoch-ms, epoch-us, epoch-ns, excel, "
    'a pattern such as "%d/%m/%Y %H:%M", or number for a float x.'
)


@commands.command("import")
def import_points(
    files: Annotated[
        list[Path], typer.Argument(help="CSV, Parquet, workbooks or InfluxDB dumps; - for standard input.")
    ],
    group: Annotated[str | None, typer.Option(help="The Group, or a range, in which series get their Tags.")] = None,
    prefix: Annotated[str, typer.Option(help="Goes before each name.")] = "",
    x: Annotated[list[str] | None, _build_column_option("--x", "Where x is; by default the time column.")] = None,
    by: Annotated[list[str] | None, _build_column_option("--by", "This column identifies the sensor.")] = None,
    skip: Annotated[list[str] | None, _build_column_option("--skip", "Ignore this column.")] = None,
    value: Annotated[list[str] | None, _build_column_option("--value", "This column holds readings or states.")] = None,
    bucket: Annotated[str | None, typer.Option(help="For InfluxDB's files: the named bucket that senders use.")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Of two values at one x, the last one wins.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and report, and store nothing.")] = False,
    time_format: Annotated[str | None, _build_reading_option("--time-format", _TIME_FORMATS)] = None,
    timezone: Annotated[
        str | None, _build_reading_option("--timezone", "Of times with none: Europe/Berlin, +05:30. UTC by default.")
    ] = None,
    repeated_hour: Annotated[
        RepeatedHour | None, _build_reading_option("--repeated-hour", "For when the clocks go back.")
    ] = None,
    decimal: Annotated[DecimalMark | None, _build_reading_option("--decimal", "The decimal mark.")] = None,
    missing: Annotated[
        list[str] | None, _build_reading_option("--missing", "A cell that means no value. May be repeated.")
    ] = None,
    keep: Annotated[
        list[float] | None, _build_reading_option("--keep", "A value such as -9999 that is a real reading.")
    ] = None,
    floats: Annotated[
        bool, _build_reading_option("--floats", "Round long integers to f64, like other numbers.")
    ] = False,
    skip_bad_rows: Annotated[
        bool, _build_reading_option("--skip-bad-rows", "Skip uneven rows, and those with no x.")
    ] = False,
    delimiter: Annotated[str | None, _build_reading_option("--delimiter", "One character, or tab.")] = None,
    header: Annotated[
        int | None, _build_reading_option("--header", "The row with the names; 0 for none.", min=0)
    ] = None,
    encoding: Annotated[
        str | None, _build_reading_option("--encoding", "Such as shift_jis; detected by default.")
    ] = None,
    sheet: Annotated[str | None, _build_reading_option("--sheet", "A workbook's sheet, by name or number.")] = None,
    as_json: AsJson = False,
    url: Url = None,
    domain: Domain = None,
    key: Key = None,
) -> None:
    """Store files, with a Tag for each series in them. Checks all of them first.

    Example: metric-broker import weather.csv --group 000C --by station --timezone Europe/Berlin
    """
    _tune_memory_management()
    from metric_broker.tabular.importer import import_files

    options = ImportOptions(
        group=group,
        prefix=prefix,
        x=x or (),
        by=by or (),
        skip=skip or (),
        value=value or (),
        bucket=bucket,
        replace=replace,
        time_format=time_format,
        timezone=timezone,
        repeated_hour=repeated_hour,
        decimal=decimal,
        missing=missing or (),
        keep=keep or (),
        floats=floats,
        skip_bad_rows=skip_bad_rows,
        delimiter=delimiter,
        header=header,
        encoding=encoding,
        sheet=sheet,
    )
    with create_client(url, domain, key) as client:
        report = import_files(client, files, options, dry_run=dry_run, progress=show_progress)
    _print_report(report, as_json=as_json, dry_run=dry_run)


def _tune_memory_management() -> None:
    """Libraries and series are many objects and little garbage, so collections are rare, and skipped at exit."""
    from metric_broker.server.allocator import configure_allocator

    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    atexit.register(gc.freeze)
    configure_allocator(_RETAINED_HEAP_BYTES)


def _print_report(report: ImportReport, *, as_json: bool, dry_run: bool) -> None:
    fields = ("address", "dtype", "name", "points", "unit", "from")
    rows = [
        (series.address, series.dtype.name, series.name, series.point_count, series.unit, series.origin)
        for series in report.series
    ]
    point_count = sum(series.point_count for series in report.series)
    if as_json:
        entries = [
            {**dict(zip(fields, row, strict=True)), "metric": series.metric, "labels": series.labels}
            for row, series in zip(rows, report.series, strict=True)
        ]
        print_json({"points": point_count, "series": entries, "notes": report.notes, "left_out": report.skipped})
        return
    if rows:
        print_table(fields, rows[:_MAX_TABLE_ROWS])
    if len(rows) > _MAX_TABLE_ROWS:
        print_diagnostic(f"These are the first {_MAX_TABLE_ROWS} series; --json lists all.")
    for line in (*report.notes, *(f"Skipped {text}" for text in report.skipped)):
        print_diagnostic(f"{line}.")
    print(f"{'Would import' if dry_run else 'Imported'} {_format_totals(point_count, len(rows))}.")


def _format_totals(point_count: int, series_count: int) -> str:
    return f"{format_count(point_count, 'point')} of {series_count:,} series"


@commands.command()
def export(
    selection: OptionalSelection = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The file to write; by default standard output.")
    ] = None,
    tags: Tags = None,
    start: Start = None,
    until: Until = None,
    timezone: TimeZone = None,
    file_format: Annotated[
        FileFormat | None, typer.Option("--format", help="By default Parquet for a .parquet file, and else CSV.")
    ] = None,
    as_json: AsJson = False,
    url: Url = None,
    domain: Domain = None,
    key: Key = None,
) -> None:
    """Write stored points as CSV or Parquet, with their Tags' settings. `import` reads them back.

    Example: metric-broker export 000C --from -7d -o week.parquet
    """
    from metric_broker.tabular.exporter import Exporter, open_output

    if output is None and as_json:
        raise BadRequestError("--json prints a summary, so the points need a file: pass --output")
    if file_format is None and output is not None and output.suffix.lower() in (".parquet", ".pq"):
        file_format = FileFormat.PARQUET
    bounds = parse_bounds(start, until, timezone)
    with create_client(url, domain, key) as client:
        exporter = Exporter(client, selection, tags, bounds, show_progress)
        with open_output(output) as file:
            (exporter.write_parquet if file_format == FileFormat.PARQUET else exporter.write_csv)(file)
    if as_json:
        print_json({"points": exporter.point_count, "series": len(exporter.addresses)})
    else:
        print_diagnostic(f"Exported {_format_totals(exporter.point_count, len(exporter.addresses))}.")
