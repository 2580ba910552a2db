"""A simulated boiler plant. Each reading is a function of the time, so a second run agrees with the first."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Seconds = NDArray[np.float64]
Readings = NDArray[Any]

LABELS = {"site": "demo"}
PUMP_STATES = {0: "OFF", 1: "RUNNING", 2: "FAULT"}
_MINUTE, _HOUR, _DAY = 60, 3600, 86_400
_FIRST_DAY = 1_735_689_600  # 2025-01-01, when the meter read zero.
_MEAN_POWER_KW, _POWER_SWING_KW = 42, 15


@dataclass(frozen=True, slots=True)
class Sensor:
    source: str
    metric: str
    dtype: str
    unit: str | None
    read: Callable[[Seconds], Readings]

    @property
    def is_discrete(self) -> bool:
        return "_d" in self.dtype


def _compute_sine(time: Seconds, period: float) -> Readings:
    return np.sin(2 * np.pi * time / period)


def _generate_noise(time: Seconds, salt: float) -> Readings:
    """Return deterministic pseudo-random values from -1 to 1."""
    return np.asarray(np.sin(time % _DAY * salt) * 43_758.5 % 2 - 1)


def _round_readings(values: Readings, decimals: int) -> Readings:
    return values.round(decimals)


def _simulate_pump(time: Seconds) -> Readings:
    """The pump stops for two minutes in ten, and trips for five minutes every seven hours."""
    return np.select([time % (7 * _HOUR) < 5 * _MINUTE, time % (10 * _MINUTE) < 2 * _MINUTE], [2, 0], 1)


def _simulate_outside_temperature(time: Seconds) -> Readings:
    return _round_readings(
        9
        + 6 * _compute_sine(time - 9 * _HOUR, _DAY)
        + 3 * _compute_sine(time, 5.3 * _DAY)
        + 0.1 * _generate_noise(time, 3.1),
        2,
    )


def _simulate_boiler_temperature(time: Seconds) -> Readings:
    overheating = 14 * (_simulate_pump(time) == 2)
    return _round_readings(
        78
        + 4 * _compute_sine(time, 10 * _MINUTE)
        + _compute_sine(time, 47)
        + overheating
        + 0.2 * _generate_noise(time, 7.7),
        2,
    )


def _simulate_pressure(time: Seconds) -> Readings:
    return _round_readings(
        1.6 + 0.8 * (_simulate_pump(time) == 1) + 0.1 * _compute_sine(time, 31) + 0.02 * _generate_noise(time, 12.9), 3
    )


def _simulate_flow(time: Seconds) -> Readings:
    return _round_readings(
        (_simulate_pump(time) == 1) * (12 + 2 * _compute_sine(time, 3 * _HOUR) + 0.3 * _generate_noise(time, 5.3)), 2
    )


def _simulate_power(time: Seconds) -> Readings:
    return _round_readings(
        _MEAN_POWER_KW + _POWER_SWING_KW * _compute_sine(time, _DAY) + 0.5 * _generate_noise(time, 9.4), 2
    )


def _simulate_energy(time: Seconds) -> Readings:
    """Return the integral of the power, in Wh."""
    swing = _POWER_SWING_KW * _DAY / (2 * np.pi) * (1 - _compute_sine(time + _DAY / 4, _DAY))
    return _round_readings((_MEAN_POWER_KW * np.maximum(time - _FIRST_DAY, 0) + swing) * 1000 / _HOUR, 0)


SENSORS = (
    Sensor("demo outside temperature", "outside_temp", "cts_f64", "°C", _simulate_outside_temperature),
    Sensor("demo boiler temperature", "boiler_temp", "cts_f64", "°C", _simulate_boiler_temperature),
    Sensor("demo pressure", "boiler_pressure", "cts_f64", "bar", _simulate_pressure),
    Sensor("demo flow", "boiler_flow", "cts_f64", "m³/h", _simulate_flow),
    Sensor("demo power", "boiler_power", "cts_f64", "kW", _simulate_power),
    Sensor("demo energy", "boiler_energy", "cts_u64", "Wh", _simulate_energy),
    Sensor("demo pump", "pump_state", "cts_d8", None, _simulate_pump),
)


def _build_tile(tile_type: str, title: str, metric: str, width: int, height: int, **fields: Any) -> dict[str, Any]:
    selector = f'{metric}{{site="$site"}}'
    return {"type": tile_type, "title": title, "select": selector, "width": width, "height": height, **fields}


_OVERHEATING = [{"above": 84, "color": "amber"}, {"above": 88, "color": "red"}]
DASHBOARD = {
    "title": "Boiler plant",
    "range": "6h",
    "variables": [{"label": "site", "value": LABELS["site"]}],
    "tiles": [
        _build_tile("value", "Boiler", "boiler_temp", 3, 2, thresholds=_OVERHEATING, stale_after="1m"),
        _build_tile("value", "Pressure", "boiler_pressure", 3, 2, thresholds=[{"below": 1.8, "color": "blue"}]),
        _build_tile("value", "Power", "boiler_power", 3, 2),
        _build_tile("value", "Outside", "outside_temp", 3, 2),
        _build_tile("chart", "Boiler temperature", "boiler_temp", 6, 4, thresholds=_OVERHEATING),
        {
            "type": "chart",
            "title": "Energy in the last hour",
            "expr": 'increase(boiler_energy{site="$site"}[1h]) / 1000',
            "unit": "kWh",
            "width": 6,
            "height": 4,
        },
        _build_tile("timeline", "Pump", "pump_state", 12, 2),
        _build_tile("table", "All sensors", "", 8, 4),
        {"type": "alerts", "title": "Active alerts", "width": 4, "height": 4},
    ],
}
