"""Schemathesis makes requests from the OpenAPI document, valid and invalid."""

import os
import subprocess
import sys

CONFIGURATION = """
[parameters]
"path.domain" = "default"
"path.id" = "999"
"""


def test_no_request_gets_a_server_error_or_an_undocumented_response(own_server, tmp_path):
    domain = own_server.open_default_domain()
    domain.publish("000C:4F01", ["2026-11-02T10:00:00Z", "2026-11-02T11:00:00Z"], [1, 2])
    domain.publish("000C:6001", [1, 2], [1, 2])
    (tmp_path / "schemathesis.toml").write_text(CONFIGURATION)
    command = [
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{own_server.url}/openapi.json"),
        *("--header", f"Authorization: Bearer {domain.key}"),
        *("--checks", "not_a_server_error,response_schema_conformance"),
        *("--phases", "examples,fuzzing", "--max-examples", os.environ.get("EXAMPLES", "15"), "--seed", "1"),
        *("--request-timeout", "30", "--max-redirects", "0", "--suppress-health-check", "all"),
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Traceback" not in own_server.log.read_text()
