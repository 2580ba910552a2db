"""Reads a table with a column for x, columns of values, and optionally columns that identify the sensor."""

from collections import Counter
from collections.abc import Iterator
from shlex import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from metric_broker.model.dtypes import parse_dtype
from metric_broker.model.errors import BadRequestError
from metric_broker.model.plurals import format_count
from metric_broker.tabular.cells import Ints, Mask, is_missing, match_cells, normalize_name, quote_cell, to_trimmed_text
from metric_broker.tabular.detection.column_roles import ColumnRoles, RoleDetector
from metric_broker.tabular.detection.sample import read_sample
from metric_broker.tabular.detection.series_names import build_column_names
from metric_broker.tabular.detection.units import clean_unit, find_unit_in_name
from metric_broker.tabular.detection.x_column import detect_x_columns, find_stated_timezone, reject_unresolved_timezone
from metric_broker.tabular.numbers import NumberParser, Numbers, find_decimal_mark
from metric_broker.tabular.options import DecimalMark
from metric_broker.tabular.readers.base import ImportContext, Reader
from metric_broker.tabular.readers.sensor_index import SensorIndex
from metric_broker.tabular.series import NO_CODE, Series
from metric_broker.tabular.spool import FLOAT, SIGNED, TEXT, UNSIGNED
from metric_broker.tabular.tables import Chunk, Table
from metric_broker.tabular.x_parser import XParser, encode_sort_keys, parse_time_cells

_UNREGISTERED = -1


class PlainReader(Reader):
    def __init__(self, context: ImportContext, table: Table, file_stem: str | None) -> None:
        super().__init__(context)
        options = context.options
        context.reject_options("a plain table, only to files from InfluxDB", "bucket")
        self._table, self._groups = table, context.require_groups()
        by_columns = {table.find_column(name, "--by") for name in options.by}
        skipped = {table.find_column(name, "--skip") for name in options.skip}
        self._x_columns = detect_x_columns(table, options, by_columns | skipped)
        self._stated_timezone = find_stated_timezone(table, self._x_columns.columns)
        self._x_parser = XParser(options, self._stated_timezone)
        self._dtype = parse_dtype("cts_f64" if self._x_columns.is_time else "f32_f64")

        columns = [index for index in range(len(table.names)) if index not in {*self._x_columns.columns, *skipped}]
        numeric_x = [] if self._x_columns.is_time else self._x_columns.columns
        self._mark = find_decimal_mark(
            table, [index for index in columns if index not in by_columns] + numeric_x, options
        )
        self._missing = {index: self._list_missing_markers(index) for index in columns}
        self._parsers = {index: NumberParser(self._mark, self._missing[index], accepts_units=True) for index in columns}
        self._roles = self._detect_roles([index for index in columns if index not in by_columns])
        self._roles.skipped |= dict.fromkeys(skipped, "--skip")

        roles = self._roles
        key_columns = [*roles.sensors, *roles.attributes, *roles.units.values()]
        self._sensors = SensorIndex(table, key_columns, len(roles.sensors), allows_empty_cells=not options.by)
        self._value_columns = sorted([*roles.numbers, *roles.states])
        self._names = self._build_value_names(file_stem, skipped)
        self._series_indexes = {column: np.empty(0, np.int64) for column in self._value_columns}
        """By column and sensor."""
        self._empty_counts: Counter[int] = Counter()

    def _list_missing_markers(self, column: int) -> tuple[str, ...]:
        """`--missing COLUMN=TEXT` applies to one column."""
        prefix = f"{self._table.names[column]}="
        return tuple(marker.removeprefix(prefix) for marker in self._options.missing)

    def _detect_roles(self, columns: list[int]) -> ColumnRoles:
        sample = read_sample(self._table, columns)
        if self._x_columns.is_time:
            x, has_x, _ = parse_time_cells(sample, self._x_columns.columns, self._x_columns.time_format)
        else:
            floats = NumberParser(self._mark).parse(sample.columns[self._x_columns.columns[0]]).floats
            x, has_x = encode_sort_keys(floats), np.isfinite(floats)
        return RoleDetector(self._table, self._options, sample.filter(has_x), x[has_x], self._parsers).detect_roles()

    def _build_value_names(self, file_stem: str | None, skipped: set[int]) -> dict[int, str]:
        # Skipped columns count too, so that --skip renames no other series.
        columns = sorted({*self._value_columns, *skipped, *self._roles.skipped})
        headers = {column: normalize_name(self._table.names[column]) for column in columns}
        generic = self._roles.generic | {column for column in columns if not headers[column]}
        if self._roles.sensors or not self._roles.generic:
            return build_column_names(headers, generic, "")
        described = self._table.describe_column(min(self._roles.generic))
        if file_stem is None and not self._options.prefix:
            raise BadRequestError(
                f"The {described} is named after its file, and a pipe has no name: pass --prefix NAME"
            )
        if self._context.file_by_stem.setdefault(file_stem or "", self._context.file_index) != self._context.file_index:
            raise BadRequestError(
                f"The {described} is named after its file, and an earlier file is also named {quote_cell(file_stem)}. "
                "Import them one at a time, with a --prefix each if they are different sensors"
            )
        return build_column_names(headers, generic, file_stem or "")

    def read(self) -> Iterator[float]:
        x_columns = self._x_columns
        for chunk in self._table.read_chunks():
            sensors = self._sensors.lookup_rows(chunk)
            if x_columns.is_time:
                x, has_x = self._x_parser.parse_times(chunk, x_columns.columns, x_columns.time_format, sensors)
            else:
                parser = NumberParser(self._mark)
                x, has_x = self._x_parser.parse_floats(chunk, x_columns.columns[0], parser, np.dtype("f4"))
            if not has_x.all():
                chunk, x, sensors = chunk.filter(has_x), x[has_x], sensors[has_x]
            for column in self._value_columns:
                self._read_column(chunk, column, x, sensors)
            yield chunk.fraction
        if self._x_parser.applied_timezone and not (self._options.timezone or self._stated_timezone):
            reject_unresolved_timezone(self._table, x_columns.columns)
        self._write_report()

    def _read_column(self, chunk: Chunk, column: int, x: Ints, sensors: Ints) -> None:
        cells, rows = chunk.columns[column], chunk.rows
        is_text, numbers = np.zeros(len(x), bool), None
        if column in self._roles.states:
            texts = to_trimmed_text(cells)
            # "None" is a state of an alarm, not the absence of one.
            is_text = ~is_missing(texts, self._missing[column]) | match_cells(texts, "none")
            has_value = is_text
        else:
            numbers = self._parsers[column].parse(cells)
            is_text, has_value = numbers.is_text, numbers.is_number | numbers.is_text
            if (is_infinite := np.isinf(numbers.floats)).any():
                raise BadRequestError(
                    f"In {self._table.describe_column(column)}, {quote_cell(cells[is_infinite.argmax()])} in row "
                    f"{rows[is_infinite][0]} is not finite. Pass --missing TEXT to skip such cells"
                )
        self._empty_counts[column] += len(x) - int(np.count_nonzero(has_value))
        series = self._lookup_series(column, sensors, has_value, rows)
        y, kinds = (np.zeros(len(x), np.int64), FLOAT) if numbers is None else self._encode_numbers(numbers, series)
        if is_text.any():
            encoded = to_trimmed_text(cells.filter(is_text)).dictionary_encode()
            y, kinds = y.copy(), np.where(is_text, TEXT, kinds)
            y[is_text] = self._registry.encode_texts(
                series[is_text], encoded.indices.to_numpy(), encoded.dictionary.to_pylist()
            )
            has_value = has_value & ~(is_text & (y == NO_CODE))
        keep = slice(None) if has_value.all() else has_value
        kinds = kinds if isinstance(kinds, int) else kinds[keep]
        self._context.add_points(series[keep], x[keep], y[keep], kinds, rows[keep])

    def _encode_numbers(self, numbers: Numbers, series: Ints) -> tuple[Ints, Ints | int]:
        if numbers.units is not None:
            pairs = pa.table({"series": series, "unit": numbers.units}).filter(pc.is_valid(numbers.units))
            for pair in pairs.group_by(["series", "unit"], use_threads=False).aggregate([]).to_pylist():
                if pair["series"] != _UNREGISTERED:
                    self._registry.set_unit(pair["series"], pair["unit"])
        if self._options.floats or not numbers.is_long.any():
            return numbers.floats.view(np.int64), FLOAT
        is_unsigned = (numbers.floats > 0) & (numbers.bits < 0)
        return numbers.bits, np.where(numbers.is_long, np.where(is_unsigned, UNSIGNED, SIGNED), FLOAT)

    def _lookup_series(self, column: int, sensors: Ints, has_value: Mask, rows: Ints) -> Ints:
        """Return each row's series, registering those that have their first value."""
        indexes = self._series_indexes[column]
        if (growth := len(self._sensors) - len(indexes)) > 0:
            indexes = self._series_indexes[column] = np.append(indexes, np.full(growth, _UNREGISTERED))
        series = indexes.take(sensors)
        if not (is_new := has_value & (series == _UNREGISTERED)).any():
            return series
        new_sensors, first_indexes = np.unique(sensors[is_new], return_index=True)
        for sensor, row in zip(new_sensors.tolist(), rows[is_new][first_indexes].tolist(), strict=True):
            new_series = self._build_series(column, self._sensors.get_cells(sensor, row))
            indexes[sensor] = self._registry.add((new_series.source, self._dtype.name), new_series)
        self._registry.require_capacity(self._groups)
        return indexes[sensors]

    def _build_series(self, column: int, cells: dict[int, str]) -> Series:
        table, roles, prefix = self._table, self._roles, self._options.prefix
        parts = [*(cells[index] for index in roles.sensors), self._names[column]]
        source = (prefix + " ".join(filter(None, parts))).strip()
        header = normalize_name(table.names[column])
        # A numbered generic name such as `field1` says more than `value` does, so it stays visible.
        is_numbered = column in roles.generic and header[-1:].isdigit()
        has_own_metric = header and (roles.sensors or is_numbered or column not in roles.generic)
        labels = {
            normalize_name(table.names[index]) or f"column_{index + 1}": cells[index]
            for index in (*roles.sensors, *roles.attributes)
            if cells[index]
        }
        unit = cells[roles.units[column]] if column in roles.units else table.units.get(column, "")
        return Series(
            source,
            f"{source} {header}" if is_numbered and not source.endswith(header) else source,
            self._groups.to_text(),
            table.describe_column(column),
            self._dtype,
            is_inferred=True,
            metric=prefix + (header if column in roles.generic else self._names[column]) if has_own_metric else source,
            labels=labels,
            unit=clean_unit(unit) or find_unit_in_name(header),
        )

    def _write_report(self) -> None:
        table, roles, x_columns = self._table, self._roles, self._x_columns
        x_format = (
            x_columns.time_format.name if x_columns.time_format else "a time" if x_columns.is_time else "a number"
        )
        zone = f", in {self._x_parser.applied_timezone}" if self._x_parser.applied_timezone else ""
        self.notes = [f"x is {' with '.join(map(table.describe_column, x_columns.columns))}, read as {x_format}{zone}"]
        if roles.sensors and not self._options.by:
            columns = " and ".join(map(table.describe_column, roles.sensors))
            self.notes.append(f"The sensor is identified by {columns}; --value or --skip overrides that")
        self.notes += self._sensors.describe_similar_names()
        if self._mark == DecimalMark.COMMA:
            self.notes.append("Numbers have a decimal comma")

        self.skipped = table.describe_skipped() + self._x_parser.describe_skipped()
        self.skipped += [f"{table.describe_column(index)}: {reason}" for index, reason in sorted(roles.skipped.items())]
        for column in self._value_columns:
            if (self._series_indexes[column] == _UNREGISTERED).all():
                self.skipped.append(f"{table.describe_column(column)}: no values")
            elif count := self._empty_counts[column]:
                self.skipped.append(f"{format_count(count, 'empty cell')} in {table.describe_column(column)}")

        suspect = quote(table.names[roles.suspects[0]] or str(roles.suspects[0] + 1)) if roles.suspects else "COLUMN"
        rounding = "" if x_columns.is_time else "Each x is rounded to f32, which has about 7 digits. "
        self.duplicate_hint = (
            f"{rounding}If sensors share the file, pass --by {suspect}; or --replace to keep the last one"
        )
