"""Reads InfluxDB's line protocol, as `influx_inspect export` and `influxd inspect export-lp` write it."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from metric_broker.kernels.string_table import StringTable
from metric_broker.model.batch import NO_X
from metric_broker.model.dtypes import DTYPES
from metric_broker.model.errors import BadRequestError
from metric_broker.model.limits import MIB
from metric_broker.model.line_sources import parse_line_source, unescape_string
from metric_broker.model.times import NANOSECONDS_BY_UNIT
from metric_broker.tabular.cells import Ints
from metric_broker.tabular.inputs import InputFile
from metric_broker.tabular.readers.base import ImportContext
from metric_broker.tabular.readers.influx import InfluxReader
from metric_broker.tabular.series import NO_CODE
from metric_broker.tabular.spool import FLOAT, SIGNED, TEXT
from metric_broker.tabular.tables import SKIP_BAD_ROWS, SkippedRows
from metric_broker.wire.line_protocol.parser import (
    STRING_DTYPE_CODE,
    Fields,
    ParseError,
    Slice,
    parse_slices,
    unpack_spans,
)
from metric_broker.wire.line_protocol.series_keys import SeriesKeyCache

BLOCK_BYTES = 4 * MIB
_MAX_STRING_BYTES = MIB
_MAX_LINE_BYTES = 64 * MIB
_FIELDS_PER_SLICE = 200_000
_INTERNAL_DATABASE = "_internal"
_DIRECTIVE = re.compile(
    rb"\n(?:# CONTEXT-(DATABASE|RETENTION-POLICY): ?([^\r\n]*)|CREATE (?:DATABASE|RETENTION) [^\n]*)"
)
_KIND_BY_DTYPE = np.array(
    [FLOAT if code in DTYPES and DTYPES[code].y.numpy.kind == "f" else SIGNED for code in range(256)]
)
_KIND_BY_DTYPE[STRING_DTYPE_CODE] = TEXT


@dataclass(slots=True)
class _DatabaseSeries:
    keys: SeriesKeyCache
    indexes: Ints
    """The index in the registry of each of `keys`."""


class LineProtocolReader(InfluxReader):
    def __init__(self, context: ImportContext, file: InputFile) -> None:
        super().__init__(context)
        self._file = file
        time_format = self._options.time_format
        self._unit_ns = None if time_format is None else NANOSECONDS_BY_UNIT.get(time_format.removeprefix("epoch-"))
        if time_format and not self._unit_ns:
            raise BadRequestError(
                f"--time-format of line protocol must be epoch-s, -ms, -us or -ns, not {time_format!r}"
            )
        self._directives = {b"DATABASE": "", b"RETENTION-POLICY": ""}
        self._series_by_database: dict[tuple[str, str], _DatabaseSeries] = {}
        self._line = 0
        """The number of the line before the text that is being parsed."""
        self._bad_lines = SkippedRows("not valid line protocol")
        self._has_internal_database = False

    def read(self) -> Iterator[float]:
        # Each text starts with the line feed of the line before it, so that a directive always follows one.
        pending = b"\n"
        with self._file.open() as stream:
            pending += stream.read(len(BOM_UTF8)).removeprefix(BOM_UTF8)
            while block := stream.read(max(BLOCK_BYTES, len(pending))):
                text = pending + block
                end = text.rfind(b"\n")
                pending = text[self._read_text(text[:end], is_last=False) :]
                if len(pending) > _MAX_LINE_BYTES:
                    raise BadRequestError(
                        f"Row {self._line + 1} is over {_MAX_LINE_BYTES:,} bytes: is a quote left open?"
                    )
                yield len(block) / self._file.estimated_size
        self._read_text(pending, is_last=True)
        self.skipped = self._bad_lines.describe()
        if self._has_internal_database:
            self.skipped.append(f"the database {_INTERNAL_DATABASE}: InfluxDB's statistics about itself")

    def _read_text(self, text: bytes, *, is_last: bool) -> int:
        """Return the number of bytes consumed: fewer than all if the text ends inside a string."""
        start = 0
        has_directives = (b"#" in text and b"\n# CONTEXT-" in text) or b"\nCREATE " in text
        for directive in _DIRECTIVE.finditer(text) if has_directives else ():
            self._read_lines(text[start : directive.start()], is_complete=True)
            if directive[1]:
                self._directives[directive[1]] = directive[2].decode(errors="replace")
            start, self._line = directive.end(), self._line + 1
        return start + self._read_lines(text[start:], is_complete=is_last)

    def _read_lines(self, text: bytes, *, is_complete: bool) -> int:
        database = self._directives[b"DATABASE"], self._directives[b"RETENTION-POLICY"]
        line_feeds = np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n"))
        consumed = len(text)
        if database[0] == _INTERNAL_DATABASE:
            self._has_internal_database = True
        else:
            for part in parse_slices(text, self._unit_ns, _FIELDS_PER_SLICE):
                fields = part.fields
                if not is_complete and (is_open := fields["error"] == ParseError.STRING).any():
                    # The string may close in the next block, unless many lines follow it.
                    line_start = int(fields["line_start"][is_open][0])
                    if len(text) - line_start < _MAX_STRING_BYTES:
                        consumed = text.rfind(b"\n", 0, line_start)
                        fields = fields[fields["line_start"] < line_start]
                rows = self._line + np.searchsorted(line_feeds, fields["line_start"])
                self._read_fields(part, fields, rows, database)
                if consumed < len(text):
                    break
        self._line += int(np.searchsorted(line_feeds, consumed))
        return consumed

    def _read_fields(self, part: Slice, fields: Fields, rows: Ints, database: tuple[str, str]) -> None:
        self._registry.skipped_text_count += part.skipped_string_count
        if (is_bad := (fields["error"] != 0) | (fields["x"] == NO_X)).any():
            if not self._options.skip_bad_rows:
                index = int(is_bad.argmax())
                cause = part.describe_error(index) if fields["error"][index] else "the line has no time"
                cause = cause.replace("set precision to s, ms, us or ns", "pass --time-format epoch-s, -ms, -us or -ns")
                raise BadRequestError(f"Row {rows[index]}: {cause}. Correct it; or {SKIP_BAD_ROWS}")
            self._bad_lines.add(np.unique(rows[is_bad]).tolist())
            fields, rows = fields[~is_bad], rows[~is_bad]
        if not len(fields):
            return
        series, y = self._lookup_series(part, fields, rows, database), fields["y"].copy()
        keep: slice | np.ndarray = slice(None)
        if (is_text := fields["dtype"] == STRING_DTYPE_CODE).any():
            y[is_text] = self._encode_strings(part, y[is_text], series[is_text])
            keep = ~(is_text & (y == NO_CODE))
        self._context.add_points(
            series[keep], fields["x"][keep], y[keep], _KIND_BY_DTYPE[fields["dtype"]][keep], rows[keep]
        )

    def _encode_strings(self, part: Slice, spans: Ints, series: Ints) -> Ints:
        strings = StringTable()
        codes, indexes = np.unique(strings.intern(part.text, *unpack_spans(spans)), return_inverse=True)
        texts = [unescape_string(value.decode(errors="replace").encode()) for value in strings.list_bytes(codes)]
        return self._registry.encode_texts(series, indexes, texts)

    def _lookup_series(self, part: Slice, fields: Fields, rows: Ints, database: tuple[str, str]) -> Ints:
        if database not in self._series_by_database:
            self._series_by_database[database] = _DatabaseSeries(SeriesKeyCache(), np.empty(0, np.int64))
        known = self._series_by_database[database]
        keys = known.keys.intern(part.text, fields)
        new_keys = np.arange(len(known.indexes), len(known.keys))
        new_indexes = []
        for key, (series_key, field, dtype_code) in zip(new_keys, known.keys.get_parts(new_keys), strict=True):
            try:
                new_indexes.append(
                    self._add_series(partial(parse_line_source, series_key, field), DTYPES[dtype_code], database)
                )
            except BadRequestError as error:
                raise BadRequestError(f"Row {rows[keys == key][0]}: {error}") from None
        known.indexes = np.append(known.indexes, np.array(new_indexes, np.int64))
        return known.indexes[keys]
