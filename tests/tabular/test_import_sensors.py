"""A column that tells sensors apart is used or named in an error, and a state never splits a series."""

import random

import pytest

from tests.tabular.harness import A, B, format_minute

HEADERS = ["VarName", "Messpunkt", "Status", "Comment", "c2"]


def build_table(header, rows):
    return f"time,{header}\n" + "".join(f"{format_minute(x)},{','.join(map(str, cells))}\n" for x, *cells in rows)


def generate_readings(order, sensors):
    """Return (minute, sensor, value) for two sensors that differ in level."""
    rng = random.Random(order)
    indexes = {"polled": [0, 1] * 20, "random": [rng.randrange(2) for _ in range(40)]}.get(order, [0] * 20 + [1] * 20)
    minutes = {"same times": [*range(20)] * 2, "stacked": [*range(0, 40, 2), *range(1, 40, 2)]}.get(order, range(40))
    return [
        (x, sensors[index], 100 * index + round(rng.random(), 2)) for x, index in zip(minutes, indexes, strict=True)
    ]


def assert_separated_or_named(files, header, value_header, readings):
    content = build_table(f"{header},{value_header}", readings)
    path = files.write(content)
    try:
        files.load(path)
    except AssertionError:
        assert f"--by {header}" in files.expect_error(path)
        files.load(path, "--by", header)
    stored = {series["labels"][header]: files.read_values()[name] for name, series in files.list_series().items()}
    sensors = {str(sensor) for _, sensor, _ in readings}
    assert stored == {name: [y for _, sensor, y in readings if str(sensor) == name] for name in sensors}


@pytest.mark.parametrize("order", ["polled", "random", "same times", "stacked"])
@pytest.mark.parametrize(
    ("header", "value_header"), [*zip(HEADERS, ["VarValue", "temp", "temp", "value", "value"], strict=True)]
)
def test_sensors_are_never_merged_whatever_the_header_says(files, order, header, value_header):
    assert_separated_or_named(files, header, value_header, generate_readings(order, ["Oven", "Belt"]))


@pytest.mark.parametrize(
    ("order", "header", "value_header"),
    [
        *((order, "Kanal", "value") for order in ("polled", "random", "same times", "stacked")),
        *((order, "Kanal", "temp") for order in ("polled", "random", "same times", "stacked")),
        ("consecutive", "sensor_id", "temp"),
        ("consecutive", "channel", "value"),
    ],
)
def test_a_numeric_identifier_is_found_too(files, order, header, value_header):
    assert_separated_or_named(files, header, value_header, generate_readings(order, [7, 12]))


@pytest.mark.parametrize("sensors", [[0, 1, 2], [4711, 815, 23, 42, 108]])
def test_numbered_sensors_in_any_order_are_not_merged_beside_named_columns(files, sensors):
    rng = random.Random(1)
    indexes = [rng.randrange(len(sensors)) for _ in range(60)]
    rows = [(x, sensors[index], 20 + 3 * index + rng.random(), rng.random()) for x, index in enumerate(indexes)]
    rows[7] = (7, "", 21, 0.5)
    assert "--by Nr2" in files.expect_error(build_table("Nr2,temp,hum", rows))


def test_integer_measurements_on_which_readings_depend_need_no_option(files):
    rng, rows = random.Random(1), []
    for x in range(120):
        pump, rssi, stage, humidity = rng.randrange(2), round(rng.gauss(-90, 4)), 1 + x // 10 % 3, 40 + x // 2
        readings = (40 * pump, rssi / 2, 100 * stage, humidity / 3)
        rows.append((x, pump, rssi, stage, humidity, rng.randrange(5), *(y + rng.random() for y in readings)))
    assert len(files.load(build_table("a,b,c,d,e,flow,snr,power,dew", rows))["series"]) == 9


def test_depths_that_a_logger_polls_in_turn_are_not_merged(files):
    assert_separated_or_named(files, "depth", "temp", generate_readings("polled", [0.5, 1.5]))


def test_a_sensor_that_first_appears_late_in_the_file_is_found(files, small_chunks):
    readings = [(x, "North" if x < 900 else "South", x % 7) for x in range(1000)]
    assert_separated_or_named(files, "Ort", "temp", readings)


@pytest.mark.parametrize("header", ["entity_id", "Quelle"])
def test_the_file_name_stays_out_of_a_series_that_a_column_identifies(files, header):
    downloads = {"attic/history.csv": ("attic", 0), "dryer/history.csv": ("dryer", 1), "later.csv": ("attic", 2)}
    for name, (entity, x) in downloads.items():
        files.load(files.write(f"{header},state,last_changed\nsensor.{entity},{x},{format_minute(x)}\n", name))
    assert files.read_values() == {"sensor.attic": [0, 2], "sensor.dryer": [1]}
    assert files.list_series()["sensor.dryer"]["labels"] == {header: "sensor.dryer"}


def test_a_long_table_has_a_type_and_a_unit_for_each_series(files):
    rows = [("temp", 18.5, "°C"), ("door", "on", ""), ("temp", "unavailable", "°C"), ("ok", "True", "")]
    rows += [("door", "off", ""), ("power", 1850, "W"), ("temp", 18.7, "°C"), ("door", "unknown", "")]
    files.load(build_table("entity_id,state,unit_of_measurement", [(x, *row) for x, row in enumerate(rows)]))
    assert files.read_values() == {"temp": [18.5, 18.7], "door": ["on", "off"], "ok": [1], "power": [1850]}
    settings = {name: (series["dtype"], series["unit"]) for name, series in files.list_series().items()}
    assert settings == {
        "temp": ("cts_f64", "°C"),
        "door": ("cts_d16", None),
        "ok": ("cts_d8", None),
        "power": ("cts_f64", "W"),
    }


def test_two_columns_identify_a_sensor_and_its_quality_does_not(files):
    rows = [
        (x, site, tag, x, "Bad" if x == 2 else "Good") for x in range(4) for site in "ab" for tag in ("flow", "level")
    ]
    files.load(build_table("Werk,Groesse,value,q", rows))
    values = files.read_values()
    assert (len(values), values["b flow"], values["b flow q"]) == (8, [0, 1, 2, 3], ["Good", "Good", "Bad", "Good"])


@pytest.mark.parametrize(
    ("header", "states"),
    [
        ("pump", ["RUNNING", "STOPPED", "RUNNING"]),
        ("pump", ["RUNNING"] * 3),
        ("rain", ["OVR"] * 3),
        ("machine", ["idle", "running"] * 3),
        ("alarm", ["none", "overheat", "none"]),
        ("Wind Dir", ["N", "NNE", "SW", "N", "S"]),
        ("Schritt", (["Mischen"] * 5 + ["Backen"] * 5) * 3),
    ],
)
def test_a_state_is_stored_and_splits_nothing(files, header, states):
    flows = [x % 3 + 0.5 for x in range(len(states))]
    files.load(build_table(f"flow,{header}", zip(range(len(states)), flows, states, strict=True)))
    assert files.read_values() == {"flow": flows, header: states}


def test_an_ambiguous_column_is_a_state_on_request(files):
    content = build_table("flow,recipe", [(0, 1.5, "Rye"), (1, 2.5, "Rye"), (2, 3.5, "Wheat")])
    assert "--value recipe" in files.expect_error(content, "--replace")
    files.load(content, "--value", "recipe")
    files.load(content, "--value", "recipe")
    assert files.read_values() == {"flow": [1.5, 2.5, 3.5], "recipe": ["Rye", "Rye", "Wheat"]}
    assert "--replace" in files.expect_error(content.replace("Wheat", "Oat"), "--value", "recipe")


def test_counters_flags_and_calendar_columns_are_readings(files):
    rows = [(x, x + 1, x % 24, x % 2, 3, round(20 + x % 24 / 3 + x / 100, 2)) for x in range(100)]
    assert len(files.load(build_table("entry_id,hour,heartbeat,setpoint,temp", rows))["series"]) == 5


def test_a_station_continues_its_series_alone_or_among_others(files):
    files.load(f"time,station,country,temp\n{A},JFK,US,1\n")
    files.load(f"time,station,country,temp\n{A},OSL,NO,2\n")
    files.load(f"country,time,station,temp\nUS,{B},JFK,3\nNO,{B},OSL,4\n", "--by", "station")
    assert files.read_values() == {"JFK US temp": [1, 3], "OSL NO temp": [2, 4]}


def test_by_does_not_merge_sensors_that_another_column_tells_apart(files):
    content = f"time,site,sensor,value\n{A},north,t1,1\n"
    files.load(content, "--by", "sensor")
    assert 'label site "north"' in files.expect_error(content.replace("north", "south").replace(A, B), "--by", "sensor")
    assert "--by site" in files.expect_error(f"{content}{B},south,t1,2\n", "--by", "sensor")


def test_several_files_are_checked_together_before_any_is_stored(files):
    first, second = files.write(f"time,temp\n{A},1\n", "a.csv"), files.write(f"time;temp\n{B};2,5\n", "b.csv")
    assert f"row 2 of {first}" in files.expect_error(files.write(f"time,temp\n{A},9\n"), first)
    assert "probe.csv: Row 2" in files.expect_error(files.write(f"time,temp\nsoon,9\n{A},1\n{B},1\n"), first)
    same_names = [files.write(f"time,value\n{x},1\n", f"{room}/log.csv") for room, x in (("attic", A), ("cellar", B))]
    assert "--prefix" in files.expect_error(*same_names)
    files.load(second, first)
    assert files.read_values() == {"temp": [1, 2.5]}
