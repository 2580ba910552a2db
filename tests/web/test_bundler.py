"""Joining the console's modules. Every browser test runs the real bundle."""

import subprocess

import pytest

from metric_broker.server.http.bundler import bundle_modules
from tests.support.requirements import require_node


def write_modules(directory, **sources):
    for name, source in sources.items():
        (directory / f"{name}.js").write_text(source)
    return directory / "main.js"


def test_a_bundle_prints_what_its_modules_print(tmp_path):
    entry_path = write_modules(
        tmp_path,
        main="import {\n  increment,\n  Box,\n} from './index.js';\nimport { NAME } from './counter.js';\n"
        "const count = 'own';\nconsole.log(increment(), increment(), getName(Box), NAME, count);\n"
        "function getName(type) {\n  return type.name;\n}\n",
        index="export { increment } from './counter.js';\nexport * from './box.js';\n",
        counter="console.log('once');\nlet count = 0;\nexport const NAME = '$1\\\\';\n"
        "export function increment() {\n  return ++count;\n}\n",
        box="export class Box {}\nexport {};\n",
    )
    (tmp_path / "bundle.js").write_text(bundle_modules(entry_path))
    outputs = [
        subprocess.check_output([require_node(), tmp_path / name], text=True) for name in ("main.js", "bundle.js")
    ]
    assert outputs == ["once\n1 2 Box $1\\ own\n"] * 2


@pytest.mark.parametrize(
    ("source", "message"),
    [("import { a } from './main.js';\n", "main.js -> other.js -> main.js"), ("export let a = 1;\n", "export let a")],
)
def test_a_cycle_or_an_unsupported_export_is_an_error(tmp_path, source, message):
    with pytest.raises(ValueError, match=message):
        bundle_modules(write_modules(tmp_path, main="import { a } from './other.js';\n", other=source))
