"""Some public names come from identifiers by reflection, so a rename could change them unnoticed."""

import re
from pathlib import Path

import httpx

from tests.support.commands import iter_commands, list_options


def test_every_released_operation_schema_limit_metric_and_option_keeps_its_name(domain):
    document = httpx.get(f"{domain.url}/openapi.json").json()
    names = {
        f"operation {method.upper()} {path} {operation['operationId']}"
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
    }
    names |= {f"schema {name}" for name in document["components"]["schemas"]}
    names |= {f"limit {name}" for name in domain.call("GET", "/metric/info")["limits"]}
    names |= {f"metric {name}" for name in re.findall(r"# TYPE (\S+)", httpx.get(f"{domain.url}/metrics").text)}
    for name, command in iter_commands():
        names |= {f"command {name}", *(f"command {name} {option}" for option in list_options(command))}
    assert set(Path(__file__).with_name("released_names.txt").read_text().splitlines()) - names == set()
