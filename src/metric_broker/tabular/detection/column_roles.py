"""Decides which columns hold readings, states or units, and which identify the sensor.

The rows are the first evidence: a column that resolves repeated x, restarts x, or alternates between smooth series
identifies sensors under any name. Names and well-known state words decide only the rest. Without evidence either way, a
text column that varies is an error, since a wrong guess would merge sensors or split one.
"""

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from shlex import quote

import numpy as np
import pyarrow as pa

from metric_broker.model.errors import BadRequestError
from metric_broker.tabular.cells import (
    Ints,
    find_majority_kind,
    is_comment_name,
    is_time_name,
    match_cells,
    quote_cell,
    split_words,
    to_trimmed_text,
)
from metric_broker.tabular.detection.row_patterns import Floats, RowPatterns
from metric_broker.tabular.detection.series_names import is_generic_name
from metric_broker.tabular.detection.units import find_unit_in_name, is_unit, is_unit_name
from metric_broker.tabular.detection.x_column import is_timezone_column
from metric_broker.tabular.numbers import NumberParser
from metric_broker.tabular.options import ImportOptions
from metric_broker.tabular.tables import Chunk, Table

_LOCATIONS = "station|site|stn|location|room|city|origin|zone|building|plant|region|province|country"
_DEVICES = "sensor|device|node|logger|meter|machine|host|channel|entity|probe|serial|mac|topic|address|unit|asset"
_QUANTITIES = "name|tag|metric|measurement|field|var|variable|parameter|series|signal|item|point|key"
_ID_NAME = re.compile(rf"id|({_LOCATIONS})s?|({_LOCATIONS}|{_DEVICES}|{_QUANTITIES})s? ?(id|name|no|nr|number|code)")
# Over numbers or state words, a name such as "sensor" is more likely that of a reading.
_WEAK_ID_NAME = re.compile(rf"{_DEVICES}|{_QUANTITIES}|.* id")
_STATE_NAME = re.compile(
    r"\b(state|status|mode|quality|qc|flags?|alarms?|errors?|faults?|events?|conditions?|weather|direction|dir"
    r"|valid(ity)?|qualifier|cd|trend|zustand|modus)\b"
)
_CALENDAR_NAME = re.compile(r"\b(year|month|week|weekday|day|doy|hour|min|minute|sec|second)\b")
_STATE_WORD = re.compile(
    r"true|false|yes|no|on|off|ok|nok|good|bad|uncertain|questionable|(in)?valid|pass|fail(ed|ure)?|open(ed|ing)?"
    r"|clos(ed?|ing)|run(ning)?|stop(ped|ping)?|start(ed|ing)?|idle|stand-?by|paused?|ready|busy|(in)?active|(en|dis)abled"
    r"|(on|off)line|(dis)?connected|(un)?locked|auto(matic)?|manual|normal|warn(ing)?|alarm|critical|err(or)?|fault"
    r"|trip(ped)?|heat(ing)?|cool(ing)?|(dis)?charging|high|low|medium|up|down|wet|dry|home|away|not_home|clear|detected"
    r"|(un)?occupied|maintenance|none|ein|aus|an|auf|zu|offen|geschlossen|wahr|falsch|ja|nein|störung|betrieb|\W+"
    r"|actual|estimated|ovr|over(range|flow)?|under(range)?|burnout|no ?data|bad input|comm fail|shutdown|#.*"
)
_MAX_COMPARED_COLUMNS = 8
_MIN_ROWS_FOR_PATTERNS = 20


@dataclass(slots=True)
class ColumnRoles:
    sensors: list[int] = field(default_factory=list)
    """The columns whose cells go into a series' name and labels."""
    attributes: list[int] = field(default_factory=list)
    """Those that --by omits, and that are constant for each sensor. They go into the labels only."""
    numbers: list[int] = field(default_factory=list)
    states: list[int] = field(default_factory=list)
    generic: set[int] = field(default_factory=set)
    """The value columns whose names don't say what was measured."""
    units: dict[int, int] = field(default_factory=dict)
    """The column with the unit of each value column that has one."""
    skipped: dict[int, str] = field(default_factory=dict)
    """The reason for each column that is not stored."""
    suspects: list[int] = field(default_factory=list)
    """The value columns that differ between rows with the same x."""


class _Role(Enum):
    SENSOR = auto()
    ATTRIBUTE = auto()
    VALUE = auto()
    FREE_TEXT = auto()
    AMBIGUOUS = auto()


class _Column:
    """The sampled cells of one column."""

    def __init__(self, index: int, name: str, cells: pa.Array, parser: NumberParser) -> None:
        self.index, self.name, self.words = index, name, " ".join(split_words(name))
        encoded = to_trimmed_text(cells).dictionary_encode()
        self.codes: Ints = encoded.indices.to_numpy().astype(np.int64)
        self.distinct = encoded.dictionary
        numbers = parser.parse(self.distinct)
        self.floats = numbers.floats[self.codes]
        self.has_numbers, self.has_text = bool(numbers.is_number.any()), bool(numbers.is_text.any())
        self.has_id_name = _ID_NAME.fullmatch(self.words) is not None
        self.has_weak_id_name = self.has_id_name or _WEAK_ID_NAME.fullmatch(self.words) is not None
        self.is_text = self.has_text and (self.has_id_name or not self.has_numbers)
        self.is_integer = self.has_numbers and bool(
            (np.floor(numbers.floats) == numbers.floats)[numbers.is_number].all()
        )
        is_filled = numbers.is_number | numbers.is_text
        if self.has_weak_id_name and self.is_text:  # NA is a valid region or station code.
            is_filled = ~match_cells(self.distinct, "")
        self.examples: list[str] = self.distinct.filter(is_filled)[:100].to_pylist()
        self.value_count, self.filled_count = int(is_filled.sum()), int(is_filled[self.codes].sum())
        self.has_state_words = 2 * sum(bool(_STATE_WORD.fullmatch(text.lower())) for text in self.examples) > len(
            self.examples
        )


class RoleDetector:
    def __init__(self, table: Table, options: ImportOptions, sample: Chunk, x: Ints, parsers: dict[int, NumberParser]):
        """`parsers` has an entry for each column that is neither x nor skipped."""
        self._table, self._options, self._row_count = table, options, len(x)
        self._columns = [
            _Column(index, table.names[index], sample.columns[index], parser) for index, parser in parsers.items()
        ]
        self._patterns = RowPatterns(x)
        self._roles = ColumnRoles(sensors=[table.find_column(name, "--by") for name in options.by])
        self._values = {table.find_column(name, "--value") for name in options.value}
        self._readings: list[_Column] = []

    def detect_roles(self) -> ColumnRoles:
        roles = self._roles
        for column in self._columns:
            if column.index in roles.sensors:
                self._patterns.add_sensor_column(column.codes)
        columns = [
            column for column in self._columns if column.index not in roles.sensors and self._is_storable(column)
        ]
        unit_columns = self._find_unit_columns(columns)
        columns = [column for column in columns if column not in unit_columns]
        self._find_readings(columns)
        # The likeliest identifiers go first, since each one explains duplicates that later columns would seem to.
        columns.sort(key=lambda column: (not column.has_id_name, not column.has_weak_id_name, not column.is_text))
        columns.sort(key=lambda column: column.has_state_words and not column.has_id_name)
        identifiers: dict[_Column, _Role] = {}
        for column in columns:
            role = self._classify(column)
            if role in (_Role.SENSOR, _Role.ATTRIBUTE, _Role.AMBIGUOUS):
                identifiers[column] = role
                self._patterns.add_sensor_column(column.codes)
                self._readings = [reading for reading in self._readings if reading is not column]
            elif role == _Role.FREE_TEXT:
                roles.skipped[column.index] = f"free text, such as {quote_cell(column.examples[0])}; --value stores it"
            else:
                is_state = column.is_text or (column.has_text and column.index in self._values)
                (roles.states if is_state else roles.numbers).append(column.index)
                if self._patterns.duplicate_count and (column.is_text or column.is_integer):
                    self._record_suspect(column)
        self._assign_identifiers(identifiers)
        for column in unit_columns:
            self._assign_unit(column)
        roles.generic &= {*roles.numbers, *roles.states}
        return roles

    def _is_storable(self, column: _Column) -> bool:
        reason = None
        if column.index in self._values:
            return True
        if column.is_text and find_majority_kind(column.examples).is_time:
            reason = "a second time"
        elif is_timezone_column(column.name, column.examples):
            reason = "a time zone"
        elif column.has_numbers and self._options.decimal is None and _has_lists(column.distinct):
            reason = f"lists, such as {quote_cell(column.examples[-1])}; for thousands, pass --decimal point"
        elif not (column.name or column.value_count) and not any(
            later.name or later.value_count for later in self._columns if later.index > column.index
        ):
            return False  # A delimiter at the end of each row.
        if reason:
            self._roles.skipped[column.index] = reason
        return reason is None

    def _find_unit_columns(self, columns: list[_Column]) -> list[_Column]:
        """A column named `unit` may also number the generating units of a plant, so its cells must agree."""
        candidates = [column for column in columns if is_unit_name(column.name) and column.index not in self._values]
        return [
            column
            for column in candidates
            if not column.has_numbers
            and (
                column.words not in ("unit", "units") or 2 * sum(map(is_unit, column.examples)) >= len(column.examples)
            )
            and not {"A", "B"} <= set(column.examples)
        ]

    def _find_readings(self, columns: list[_Column]) -> None:
        self._readings = [column for column in columns if column.has_numbers and not column.is_text]
        generic = [column for column in columns if is_generic_name(column.name)]
        if not self._readings:  # A log of states: its generic or last column holds them.
            texts = generic or [column for column in columns if column.is_text and not column.has_id_name]
            self._values |= {column.index for column in texts[-1:] if not is_comment_name(column.name)}
        self._roles.generic = {column.index for column in generic if not column.is_text or column.index in self._values}

    @property
    def _is_long_table(self) -> bool:
        """Whether a value column has a generic name, so that other columns must say what was measured."""
        return any(self._table.names[index] for index in self._roles.generic)

    def _classify(self, column: _Column) -> _Role:
        if (
            column.index in self._values
            or not column.value_count
            or (column.name and column.index in self._roles.generic)
        ):
            return _Role.VALUE
        return self._classify_text(column) if column.is_text else self._classify_numbers(column)

    def _classify_text(self, column: _Column) -> _Role:
        patterns, codes = self._patterns, column.codes
        change_rate = patterns.compute_change_rate(codes)
        is_comment, has_state_name = is_comment_name(column.name), _STATE_NAME.search(column.words) is not None
        if column.has_id_name and not (column.words == "id" and self._is_unique(column)):
            return _Role.SENSOR if change_rate else _Role.ATTRIBUTE
        if column.has_state_words:
            is_polled = self._is_long_table and self._row_count >= 8 and patterns.is_cyclic(codes)
            return _Role.AMBIGUOUS if is_polled else _Role.VALUE
        if change_rate and self._has_sensor_pattern(column):
            return _Role.AMBIGUOUS if is_comment or has_state_name else _Role.SENSOR
        if is_comment:
            return _Role.FREE_TEXT
        is_sparse = 2 * column.filled_count <= self._row_count
        if not change_rate:
            return _Role.VALUE if has_state_name or find_unit_in_name(column.name) else _Role.ATTRIBUTE
        if is_sparse or (has_state_name and not self._is_long_table):
            return _Role.VALUE
        if self._is_unique(column) and not (self._is_long_table and column.words != "id"):
            return _Role.FREE_TEXT
        if column.has_weak_id_name:
            return _Role.SENSOR
        # One logger's state: it lasts for several evenly spaced rows, and returns to earlier values.
        is_recurring = change_rate * self._row_count > column.value_count + 1
        is_state = change_rate < 1 / 3 and is_recurring and patterns.has_regular_x() and not self._is_long_table
        return _Role.VALUE if is_state else _Role.AMBIGUOUS

    def _is_unique(self, column: _Column) -> bool:
        is_distinct = column.value_count == column.filled_count >= _MIN_ROWS_FOR_PATTERNS
        return is_distinct and not self._patterns.can_resolve_duplicates(column.codes, 0.5)

    def _has_sensor_pattern(self, column: _Column) -> bool:
        patterns, codes = self._patterns, column.codes
        if 2 * column.filled_count <= self._row_count:
            return False
        if patterns.can_resolve_duplicates(codes, 0.2):
            return True
        return column.value_count < column.filled_count and (
            patterns.is_stacked(codes) or patterns.is_cyclic(codes) or self._is_smoother_when_split(column)
        )

    def _is_smoother_when_split(self, column: _Column) -> bool:
        return self._patterns.is_smoother_when_split(column.codes, self._list_other_readings(column))

    def _list_other_readings(self, column: _Column) -> list[Floats]:
        others = [reading for reading in self._readings if reading is not column]
        others.sort(key=lambda reading: reading.index not in self._roles.generic)
        return [other.floats for other in others[:_MAX_COMPARED_COLUMNS]]

    def _classify_numbers(self, column: _Column) -> _Role:
        patterns, codes = self._patterns, column.codes
        is_repeating = column.value_count < column.filled_count
        if len(self._readings) < 2 or is_time_name(column.name) or _CALENDAR_NAME.search(column.words):
            return _Role.VALUE
        has_id_name = column.has_id_name or (column.has_weak_id_name and self._is_long_table)
        is_counter = not is_repeating and re.fullmatch(r"(.* )?id|room", column.words) and not _is_device_id(column)
        if column.is_integer and has_id_name and not is_counter and 2 * column.filled_count > self._row_count:
            return _Role.SENSOR if patterns.compute_change_rate(codes) else _Role.ATTRIBUTE
        if column.has_text or not is_repeating or column.value_count < 2:
            return _Role.VALUE
        if self._is_interleaved(column):
            return _Role.AMBIGUOUS
        if column.filled_count < self._row_count:
            return _Role.VALUE
        if column.is_integer and column.words.endswith(" id") and patterns.compute_change_rate(codes):
            return _Role.AMBIGUOUS
        if 2 * column.value_count > self._row_count:
            return _Role.VALUE
        if patterns.can_resolve_duplicates(codes, 0.99):
            return _Role.AMBIGUOUS
        signs = (self._is_long_table and column.is_integer, patterns.is_cyclic(codes))
        is_identifier = (
            all(signs) or (any(signs) and self._is_smoother_when_split(column)) or patterns.is_stacked(codes)
        )
        return _Role.AMBIGUOUS if is_identifier else _Role.VALUE

    def _is_interleaved(self, column: _Column) -> bool:
        is_filled = np.isfinite(column.floats)
        if not column.is_integer or is_filled.mean() < 0.9 or 2 * column.value_count > self._row_count:
            return False
        numbers = np.where(is_filled, column.floats, column.floats[is_filled.argmax()])
        readings = (np.where(is_filled, reading, np.nan) for reading in self._list_other_readings(column))
        return self._patterns.is_interleaved(numbers, readings)

    def _record_suspect(self, column: _Column) -> None:
        has_other_values = len(self._readings) > (column in self._readings)
        if has_other_values and not self._roles.suspects and not self._patterns.count_duplicates(column.codes):
            self._roles.suspects.append(column.index)

    def _assign_identifiers(self, identifiers: dict[_Column, _Role]) -> None:
        """Use them where no option is needed to read the table; else raise the error that names the options."""
        by_options = " ".join(f"--by {self._format_argument(column)}" for column in self._sort_columns(identifiers))
        for column, role in identifiers.items():
            if role == _Role.ATTRIBUTE or (role == _Role.SENSOR and self._is_long_table and not self._options.by):
                continue
            argument, examples = self._format_argument(column), " and ".join(map(quote_cell, column.examples[:2]))
            verb = "may identify" if role == _Role.AMBIGUOUS else "identifies"
            raise BadRequestError(
                f"The {self._table.describe_column(column.index)} {verb} sensors, such as {examples}. "
                f"Pass {'also ' if self._options.by else ''}{by_options} for separate series; "
                f"--value {argument} if it is a reading or a state; or --skip {argument} to ignore it"
            )
        target = self._roles.attributes if self._options.by else self._roles.sensors
        target += [column.index for column in self._sort_columns(identifiers)]

    @staticmethod
    def _sort_columns(columns: dict[_Column, _Role]) -> list[_Column]:
        return sorted(columns, key=lambda column: column.index)

    def _format_argument(self, column: _Column) -> str:
        return (
            quote(column.name) if column.name and self._table.names.count(column.name) == 1 else str(column.index + 1)
        )

    def _assign_unit(self, column: _Column) -> None:
        """A unit belongs to the generic value column, or else to the nearest one, by preference on its left."""
        roles = self._roles
        candidates = [index for index in roles.numbers if index in roles.generic] or roles.numbers
        if candidates:
            nearest = min(candidates, key=lambda index: (abs(index - column.index), index))
            roles.units[nearest] = column.index


def _is_device_id(column: _Column) -> bool:
    return column.has_id_name and column.words not in ("id", "room")


def _has_lists(distinct: pa.Array) -> bool:
    """Whether cells such as `204,207,203` occur, and none that only a thousands separator explains."""
    if not match_cells(distinct[:1000], r"\d{3}(,\d{3}){2,}").any():
        return False
    return not match_cells(distinct, r"-?\d\d?(,\d{3})+|-?\d+(,\d{3})+\.\d*").any()
