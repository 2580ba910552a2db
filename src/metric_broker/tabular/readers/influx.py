"""What the readers of InfluxDB's files share: series get the sources that live line protocol continues."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from metric_broker.model.dtypes import Dtype
from metric_broker.model.errors import BadRequestError
from metric_broker.model.line_sources import LineSource, parse_bucket_name
from metric_broker.tabular.options import ImportOptions
from metric_broker.tabular.readers.base import ImportContext, Reader
from metric_broker.tabular.series import Series

_DEFAULT_POLICY = "autogen"
_LINE = re.compile(r'(?:[^\s\\]|\\.)+ (?:[^\s\\=,]|\\.)+=(?:"|[-+.\w]+(?:,.+=.*| -?\d+|)\s*$)')
_SAMPLE_LINES = 10


def is_line_protocol(lines: list[str]) -> bool:
    if lines and lines[0].startswith(("# DDL", "# DML", "# INFLUXDB EXPORT")):
        return True
    sample = [line for line in lines if line.strip() and not line.startswith("#")][:_SAMPLE_LINES]
    return 2 * sum(_LINE.match(line[:10_000]) is not None for line in sample) > len(sample)


def is_annotated_csv(lines: list[str]) -> bool:
    return any(re.match(r'"?#datatype"?[, ;\t]', line) for line in lines[:_SAMPLE_LINES])


SourceBuilder = Callable[[str | None], LineSource]
"""Takes the name of a bucket, or None."""


@dataclass(slots=True, eq=False, kw_only=True)
class InfluxSeries(Series):
    build_source: SourceBuilder
    database: tuple[str, str]
    """With its retention policy."""


class InfluxReader(Reader):
    def __init__(self, context: ImportContext) -> None:
        super().__init__(context)
        context.reject_options("a file from InfluxDB", "x", "by", "skip", "value", "prefix", "missing")
        self._groups = context.require_groups()

    def _add_series(self, build_source: SourceBuilder, dtype: Dtype, database: tuple[str, str] = ("", "")) -> int:
        source, name, metric, labels = build_source(None)
        groups, origin = self._groups.to_text(), database[0] or "InfluxDB"
        series = InfluxSeries(source, name, groups, origin, dtype, build_source=build_source, database=database)
        series.metric, series.labels = metric, labels
        index = self._registry.add((database, source, dtype.name), series)
        # A dump has a point again for each time that it was overwritten and not yet compacted.
        self._context.spool.replaceable_series.add(index)
        return index


def assign_buckets(all_series: Iterable[Series], options: ImportOptions) -> list[str]:
    """Give each database and retention policy its own sources. Return notes on the buckets that continue them."""
    members = [series for series in all_series if isinstance(series, InfluxSeries)]
    databases = list(dict.fromkeys(series.database for series in members))
    names = list(dict.fromkeys(name for name, _ in databases if name))
    bucket = None if options.bucket is None else parse_bucket_name(options.bucket)
    if options.bucket is not None and bucket is None:
        raise BadRequestError(
            f"--bucket {options.bucket!r} has only hex digits and hyphens, so it means Groups: omit it"
        )
    if bucket and len(names) > 1:
        raise BadRequestError(f"--bucket {bucket} would merge the databases {', '.join(names)}: omit it")
    buckets, notes = {}, []
    for name, policy in databases:
        policies = [other_policy for other_name, other_policy in databases if other_name == name]
        is_main_policy = policy == (_DEFAULT_POLICY if _DEFAULT_POLICY in policies else policies[0])
        own_bucket = bucket
        if name and not bucket and (len(names) > 1 or not is_main_policy):
            own_bucket = name if parse_bucket_name(name) else f"{name}_db"
        buckets[name, policy] = own_bucket if is_main_policy else f"{own_bucket}/{policy}"
        subject = (
            f"the database {name}{'' if is_main_policy else f', retention policy {policy}'}" if name else "these series"
        )
        if setting := buckets[name, policy]:
            notes.append(f'To continue {subject}, write with bucket = "{setting}" and a key with P on {options.group}')
        else:
            notes.append(f'To continue {subject}, write with bucket = "{options.group}"')
    for series in members:
        if own_bucket := buckets[series.database]:
            series.source, series.name, _, series.labels = series.build_source(own_bucket)
    return notes
