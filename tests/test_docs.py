"""The manual names all that the code offers, its links lead somewhere, and its examples run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from metric_broker.model import limits
from metric_broker.model.dtypes import X_TYPES, Y_TYPES
from metric_broker.model.errors import CloseCode, ErrorCode
from metric_broker.model.ops import CLIENT_OPS, ServerOp
from tests.support.commands import iter_commands, list_options
from tests.support.requirements import PROJECT, require_program
from tests.support.server import Server

PAGES = {path.name: path.read_text() for path in (*PROJECT.glob("*.md"), *PROJECT.glob("docs/*.md"))}
MANUAL = "\n".join(PAGES.values())


def parse_table_rows(page):
    return [
        [cell.strip(" `") for cell in line.split("|")[1:-1]]
        for line in PAGES[page].splitlines()
        if line.startswith("|")
    ]


def list_examples(language):
    return [
        pytest.param(code, id=f"{name} {number}")
        for name, text in sorted(PAGES.items())
        for number, code in enumerate(re.findall(rf"^```{language}\n(.*?)^```", text, re.S | re.M), 1)
    ]


def test_the_limits_are_the_codes():
    rows = re.findall(r"^\| `(\w+)` \| ([\d,]+) \|", PAGES["limits.md"], re.M)
    assert sorted((name, int(value.replace(",", ""))) for name, value in rows) == sorted(limits.list_limits().items())


def test_op_error_and_close_codes_and_dtypes_are_the_codes():
    rows = parse_table_rows("websocket.md")
    for op in CLIENT_OPS:
        codes = [f"{code:02X}" for code in (op.code, op.code + 1, op.ok, op.error)]
        assert any(row[0].split("`")[0] == op.op_type.text and row[1:3] + row[5:] == codes for row in rows), op
    assert {f"{op:02X}" for op in ServerOp} <= {row[1] for row in rows}
    assert {(code.text, str(code.value)) for code in ErrorCode} <= {tuple(row[:2]) for row in rows}
    assert {"1000", *(str(code.value) for code in CloseCode)} == {row[0] for row in rows if row[0].isdigit()}
    assert [
        value_type.name
        for value_type in (*X_TYPES, *Y_TYPES.values())
        if f"`{value_type.name}`" not in PAGES["concepts.md"]
    ] == []


def test_every_route_and_metric_is_in_the_manual(server):
    paths = httpx.get(f"{server.url}/openapi.json").json()["paths"]
    endings = [re.sub(r"^/api/\{domain\}(/metric)?(/prometheus/api/v1/|/query/)?", "", path) for path in paths]
    assert [ending for ending in endings if not re.search(rf"{re.escape(ending)}[`?]", MANUAL)] == []
    metrics = re.findall(r"^metric_broker_(\w+)", httpx.get(f"{server.url}/metrics").text, re.M)
    assert len(metrics) > 10
    assert [name for name in metrics if f"`{name}" not in PAGES["operation.md"]] == []


def test_the_manual_has_every_command_and_option_and_each_help_an_example():
    known = {"--help", "--version"}
    for name, command in iter_commands():
        options = {option for option in list_options(command) if option.startswith("--")}
        assert f"`{name}" in MANUAL and f"metric-broker {name}" in f"{command.help}{command.epilog}", name
        assert [option for option in options if not re.search(rf"{option}\b(?!-)", MANUAL)] == [], name
        known |= options
    used = {option for line in re.findall(r"metric-broker .*", MANUAL) for option in re.findall(r" (--[a-z-]+)", line)}
    assert used <= known


def test_links_lead_somewhere():
    for page in (*PROJECT.glob("*.md"), *PROJECT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
                assert anchor in [
                    re.sub(r"[^\w -]", "", value_type).lower().replace(" ", "-") for value_type in headings
                ], f"{page.name}: {anchor}"
    assert [page.name for page in PROJECT.glob("docs/*.md") if f"(docs/{page.name})" not in PAGES["README.md"]] == []


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Run an example in the directory of a server that has a few points."""
    directory = tmp_path_factory.mktemp("reader")
    for name in ("readings.csv", "boiler.csv"):
        (directory / name).write_text("time,temp\n2026-11-02 10:00,21.5\n2026-11-02 10:05,21.7\n")
    (directory / "weather.csv").write_text("origin,time,temp\nEWR,2013-01-01 06:00,39.02\nJFK,2013-01-01 06:00,39.92\n")
    with Server(directory / "data") as server:
        domain = server.open_default_domain()
        domain.call("POST", "/metric/data", {"measurements": [{"address": "000C:3E01", "y": 1}]})
        environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "METRIC_BROKER_PORT": str(server.port),
            "KEY": domain.key,
        }

        def run_example(command, code):
            code = code.replace("https://broker.example.com", server.url).replace(":8750", f":{server.port}")
            result = subprocess.run(
                [*command, code], cwd=directory, env=environment, capture_output=True, text=True, timeout=120
            )
            assert result.returncode == 0, result.stdout + result.stderr

        yield run_example


@pytest.mark.parametrize(
    "code",
    [
        example
        for example in list_examples("sh")
        if not re.search(r"\b(make|pip|npm|serve|migrate|python3?)\b", example.values[0])
    ],
)
def test_shell_examples_run(run, code):
    """All but those that install something or start a server."""
    for program in {"curl", "promtool"} & set(code.split()):
        require_program(program)
    ending = re.sub(r"^(metric-broker demo)(?!.*--for)", r"\1 --for 0s", code, flags=re.M).replace(
        "-broker sub ", "-broker sub --count 1 "
    )
    run(["bash", "-e", "-o", "pipefail", "-c"], ending.replace("curl ", "curl --fail-with-body "))


# What the examples assume. An example that listens for ever ends at its first `print`.
PRELUDE = """
import asyncio, ast, os, sys
import numpy as np, pandas as pd
from metric_broker.client import *

client = other_client = Client()
key, start, until = os.environ["KEY"], "2026-11-02T00:00:00Z", "2026-11-03T00:00:00Z"
addresses, values, times = ["000C:4F01", "000C:4F02"], np.array([1.0, 2.0]), np.array([1, 2], "datetime64[s]")
frame = pd.DataFrame({"time": pd.to_datetime(times, utc=True), "heat": values, "flow": values})
print = lambda *_: sys.exit()
source = sys.argv[1].replace('"acme"', '"default"')
if pending := eval(compile(source, "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)):
    asyncio.run(pending)
"""


@pytest.mark.parametrize("code", list_examples("python"))
def test_python_examples_run(run, code):
    run([sys.executable, "-c", PRELUDE], code)
