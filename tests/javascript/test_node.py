"""Runs the node:test files."""

import json

import numpy as np
import pytest

from metric_broker.model import dtypes, errors, ops


@pytest.mark.parametrize("subject", ["codec", "console"])
def test_modules_that_need_no_server(run_node, subject):
    run_node(f"{subject}.test.js")


@pytest.mark.parametrize("subject", ["socket", "resume", "rest"])
def test_the_client_keeps_its_promises_on_a_real_server(run_node, domain, subject):
    run_node(f"{subject}.test.js", domain)


def test_the_client_keeps_its_promises_across_crashes(run_node, own_server):
    run_node("crash.test.js", own_server.open_default_domain())


def test_tables_and_f16_rounding_agree_with_python(run_node, tmp_path):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(float)
    ties = (halves[:-1] + halves[1:]) / 2
    edges = np.concatenate([halves, ties])
    values = np.concatenate([edges, np.nextafter(edges, np.inf), np.nextafter(edges, 0), -edges])
    expected = {
        "dtypes": [[d.code, d.name, d.x.numpy.itemsize, d.y.numpy.itemsize] for d in dtypes.DTYPES.values()],
        "clientOps": [[op.op_type.text, op.code, op.ok, op.error] for op in ops.CLIENT_OPS],
        "errors": [[code, code.text] for code in errors.ErrorCode],
        "closeCodes": list(errors.CloseCode),
        "doubles": values.tolist(),
        "halves": values.astype(np.float16).astype(float).tolist(),
    }
    (tmp_path / "expected.json").write_text(json.dumps(expected))
    run_node("agreement.test.js", None, tmp_path / "expected.json")
