"""The steps of an import: read every file, check the points, and only then allocate and store."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from metric_broker.client import Client
from metric_broker.model import limits
from metric_broker.model.addresses import Ranges
from metric_broker.model.claims import ALL_CLAIMS, Claim, Permissions
from metric_broker.model.dtypes import parse_dtype
from metric_broker.model.errors import BadRequestError, ConflictError
from metric_broker.model.plurals import format_count
from metric_broker.model.text_states import TEXT_STATE_DTYPE
from metric_broker.tabular.cells import quote_cell
from metric_broker.tabular.csv_table import CsvTable
from metric_broker.tabular.export_columns import is_export
from metric_broker.tabular.inputs import InputFile, open_input
from metric_broker.tabular.options import ImportOptions
from metric_broker.tabular.progress import Advance, Progress, discard_progress
from metric_broker.tabular.readers.annotated_csv import AnnotatedCsvReader
from metric_broker.tabular.readers.base import ROWS_PER_FILE, ImportContext, Reader
from metric_broker.tabular.readers.export_table import ExportReader
from metric_broker.tabular.readers.influx import assign_buckets, is_annotated_csv, is_line_protocol
from metric_broker.tabular.readers.plain_table import PlainReader
from metric_broker.tabular.series import Series, require_tag_count
from metric_broker.tabular.spool import TEXT, DuplicateXError, Points, Spool
from metric_broker.tabular.stored_series import StoredSeries, format_x
from metric_broker.tabular.tables import ParquetTable
from metric_broker.tabular.value_checks import ValueChecker
from metric_broker.tabular.writer import SeriesWriter, find_writable


@dataclass(slots=True)
class ImportReport:
    series: list[Series] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


def import_files(
    client: Client,
    paths: Sequence[Path],
    options: ImportOptions,
    *,
    dry_run: bool = False,
    progress: Progress = discard_progress,
) -> ImportReport:
    with Spool(replace=options.replace) as spool:
        return _Import(client, paths, ImportContext(options, spool), progress).run(dry_run=dry_run)


class _Import:
    def __init__(self, client: Client, paths: Sequence[Path], context: ImportContext, progress: Progress) -> None:
        self._client, self._paths, self._context, self._progress = client, paths, context, progress
        self._options, self._spool, self._series = context.options, context.spool, context.registry.series
        self._report = ImportReport()
        self._readers: list[Reader] = []
        principal = client.me()  # Early, so that a wrong URL or key doesn't wait for a long file.
        self._permissions = Permissions(ALL_CLAIMS if principal["admin"] else map(Claim.from_json, principal["claims"]))

    def run(self, *, dry_run: bool) -> ImportReport:
        checker = self._read_and_summarize()
        members = self._report.series = [series for series in self._series if series.point_count]
        members.sort(key=lambda series: series.address or "")
        skipped_text_count = self._context.registry.skipped_text_count
        if not members:
            if any(not isinstance(reader, ExportReader) for reader in self._readers):
                raise BadRequestError(
                    f"There are no values to import. Skipped: {'; '.join(self._report.skipped) or '-'}"
                )
            return self._report
        groups = _merge_groups(members)
        self._permissions.require("P", groups)
        stored = StoredSeries(self._client, groups, self._describe_row, replace=self._options.replace)
        for series in members:
            _validate_settings(series)
            stored.match_series(series)
        writable = find_writable(members, self._permissions)
        self._check_points(checker, stored, writable)
        pending = self._redirect_without_write_claim(members, stored, writable)
        for (group_text, _), count in Counter((series.groups, series.dtype) for series in pending).items():
            require_tag_count(count, Ranges.from_text(group_text, "--group"))
        if not dry_run:
            writer = SeriesWriter(self._client, self._series, stored)
            with self._progress("Storing", sum(series.point_count for series in pending)) as advance:
                writer.write(pending, self._spool, writable, advance)
            skipped_text_count += writer.skipped_text_count
        if skipped_text_count:
            max_length, max_count = limits.TEXT_STATE_CHARACTERS, limits.TEXT_STATES_PER_TAG
            rule = f"a timestamp, over {max_length} characters, or beyond a series' {max_count} states"
            self._report.skipped.append(f"{format_count(skipped_text_count, 'text')}: {rule}")
        return self._report

    def _read_and_summarize(self) -> ValueChecker:
        try:
            with self._progress("Reading", len(self._paths)) as advance:
                for self._context.file_index, path in enumerate(self._paths):  # noqa: B020
                    self._read_file(path, advance)
            self._report.notes += assign_buckets(self._series, self._options)
            checker, point_count = ValueChecker(self._series, self._options, self._describe_row), 0
            for points in filter(len, self._spool.iterate_batches()):
                checker.add(points)
                point_count += len(points)
        except DuplicateXError as error:
            raise self._build_duplicate_error(error.pair) from None
        self._report.skipped += checker.finish()
        if duplicate_count := self._spool.added_count - point_count:
            rule = (
                "the last value wins"
                if self._options.replace or self._spool.replaceable_series
                else "with the same value"
            )
            self._report.skipped.append(f"{format_count(duplicate_count, 'point')} whose x occurs again, {rule}")
        return checker

    def _read_file(self, path: Path, advance: Advance) -> None:
        prefix = f"{path}: " if len(self._paths) > 1 else ""
        try:
            with open_input(path, self._options.encoding, self._options.sheet) as file:
                self._readers.append(reader := self._create_reader(file))
                remaining = 1.0
                for fraction in reader.read():
                    advance(step := min(fraction, remaining))
                    remaining -= step
        except BadRequestError as error:
            raise BadRequestError(f"{prefix}{error}") from None
        self._report.notes += [prefix + note for note in reader.notes]
        self._report.skipped += [f"{text} (in {path})" if prefix else text for text in reader.skipped]

    def _create_reader(self, file: InputFile) -> Reader:
        if not file.is_parquet and is_annotated_csv(file.head_lines):
            return AnnotatedCsvReader(self._context, file)
        if not file.is_parquet and is_line_protocol(file.head_lines):
            from metric_broker.tabular.readers.line_protocol import LineProtocolReader  # It loads Numba.

            return LineProtocolReader(self._context, file)
        table = ParquetTable(file.path) if file.is_parquet else CsvTable(file, self._options)
        if is_export(table.names) and not (self._options.x or self._options.by):
            return ExportReader(self._context, table, self._client)
        if {"_time", "_value", "_field", "_measurement"} <= set(table.names) and not self._options.x:
            raise BadRequestError(
                "This result of an InfluxDB query lacks the #datatype rows that give its fields' types. "
                "Export it with `influx query --raw`; or pass --x _time to read it as a plain table"
            )
        return PlainReader(self._context, table, file.stem)

    def _describe_row(self, position: int) -> str:
        file_index, row = divmod(int(position), ROWS_PER_FILE)
        return f"row {row} of {self._paths[file_index]}" if len(self._paths) > 1 else f"row {row}"

    def _build_duplicate_error(self, pair: Points) -> ConflictError:
        series = self._series[pair.series[0]]
        texts = {code: quote_cell(text) for text, code in series.texts.items()}
        numbers = pair.to_floats() if series.is_inferred else series.decode_y(pair)
        values = [texts[pair.y[index]] if pair.kinds[index] == TEXT else numbers[index] for index in (0, 1)]
        first, second = (f"{values[index]} in {self._describe_row(pair.rows[index])}" for index in (0, 1))
        file_indexes = [row // ROWS_PER_FILE for row in pair.rows.tolist()]
        hint = self._readers[file_indexes[1]].duplicate_hint
        if file_indexes[0] != file_indexes[1]:
            hint = "Import different sensors with a --prefix each; or pass --replace to keep the last one"
        x = format_x(series.decode_x(pair)[0], series.dtype)
        return ConflictError(f"{series.describe()} has two values at {x}: {first} and {second}. {hint}")

    def _check_points(self, checker: ValueChecker, stored: StoredSeries, writable: set[Series]) -> None:
        long_integers = {
            index
            for index, series in enumerate(self._series)
            if series.is_inferred and series.dtype.y.is_string_in_json
        }
        needs_comparison = any(
            not self._options.replace or (series.address and series not in writable) for series in stored.entries
        )
        if not (long_integers or needs_comparison):
            return
        with self._progress("Checking", self._spool.added_count) as advance:
            for points in self._spool.iterate_batches():
                for index, segment in points.iterate_series() if long_integers else ():
                    if index in long_integers:
                        checker.reject_inexact_integers(self._series[index], points[segment])
                if needs_comparison:
                    stored.compare_points(self._series, points)
                advance(len(points))

    def _redirect_without_write_claim(
        self, members: list[Series], stored: StoredSeries, writable: set[Series]
    ) -> list[Series]:
        """Return the series to store. An export's server times and texts need W, and otherwise go to new `cts` Tags."""
        pending, is_incomplete = [], False
        for series in members:
            if series.address is None or series in writable:
                pending.append(series)
                continue
            if stored.equal_counts[series] == series.point_count:
                continue
            pending.append(series)
            is_incomplete |= series not in stored.entries and bool(series.source or series.name or series.unit)
            if series.dtype.x.is_server_time or (series.texts and series.dtype.x.is_time):
                if series.dtype.x.is_server_time or not series.source:
                    name = series.name and series.name[: limits.NAME_CHARACTERS - 12]
                    series.source = series.name = f"{name} ({series.address})" if name else series.address
                series.dtype = parse_dtype(TEXT_STATE_DTYPE if series.texts else f"cts_{series.dtype.y.name}")
                series.address, is_incomplete = None, True
        if is_incomplete:
            self._report.notes.append(
                "The key lacks W, so settings are not restored, and series with server time or texts get new cts Tags"
            )
        return pending


def _merge_groups(members: list[Series]) -> Ranges:
    texts = {series.groups for series in members}
    return Ranges.from_spans(span for text in texts for span in Ranges.from_text(text, "--group").spans)


def _validate_settings(series: Series) -> None:
    texts = [series.source, series.name, series.metric, series.unit, *series.labels, *series.labels.values()]
    if len(longest := max(filter(None, texts), key=len, default="")) > limits.NAME_CHARACTERS:
        raise BadRequestError(
            f"{quote_cell(longest)} ({series.origin}) has {len(longest):,} characters, and the max of a name, unit or "
            f"label is {limits.NAME_CHARACTERS}"
        )
    if len(series.labels) > limits.LABELS_PER_TAG:
        raise BadRequestError(
            f"{series.describe()} has {len(series.labels)} labels, and the max is {limits.LABELS_PER_TAG}"
        )
