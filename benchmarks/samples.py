"""Real sensor data, from the directory `shared/data` beside the checkout. Each numeric column is a series."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from benchmarks.points import Points, concatenate_points, make_series_addresses

SAMPLE_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"


def load_nab_and_weather() -> Points:
    return _convert_to_points([*_read_nab(), *_read_weather()])


def load_all_with_times() -> Points:
    """Omit only the I-V curve, whose x is a voltage, which no peer can store."""
    return _convert_to_points([*_read_nab(), *_read_weather(), *_read_solar_loggers()])


def _read_nab() -> Iterator[pa.Table]:
    for path in sorted((SAMPLE_DIRECTORY / "nab").glob("*.csv")):
        yield csv.read_csv(path)


def _read_weather() -> Iterator[pa.Table]:
    table = csv.read_csv(SAMPLE_DIRECTORY / "nyc-weather" / "weather.csv")
    readings = ("temp", "dewp", "humid", "wind_dir", "wind_speed", "wind_gust", "precip", "pressure", "visib")
    for station in table["origin"].unique():
        yield table.filter(pc.equal(table["origin"], station)).select(["time_hour", *readings])


def _read_solar_loggers() -> Iterator[pa.Table]:
    header = csv.ReadOptions(skip_rows=1, skip_rows_after_names=2)
    times = csv.ConvertOptions(timestamp_parsers=["%m/%d/%Y %H:%M"])
    for path in sorted((SAMPLE_DIRECTORY / "pecos-pv").glob("*.dat")):
        yield csv.read_csv(path, read_options=header, convert_options=times)


def _convert_to_points(tables: list[pa.Table]) -> Points:
    """The first column of each table is its time."""
    columns = [(table.column(0), column) for table in tables for column in table.columns[1:]]
    series = []
    for address, (times, values) in zip(make_series_addresses(len(columns)), columns, strict=True):
        x = times.to_numpy().astype("datetime64[ns]").astype(np.int64)
        y = values.cast(pa.float64()).to_numpy()
        series.append(Points(np.full(len(x), address), x, y)[~np.isnan(y)])
    return concatenate_points(series).deduplicate()
