"""The client as users get it: installed from `npm pack`, or loaded by a browser."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from metric_broker import __version__
from tests.support.requirements import PROJECT, QUIET_CHROMIUM, require, require_chromium, require_node, require_program

CLIENT = PROJECT / "src" / "metric_broker" / "web" / "client"
TSC = PROJECT / "node_modules" / ".bin" / "tsc"


def run_command(directory, *command):
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    """A project that has installed the packed client."""
    require_node()
    npm = require_program("npm")
    require(TSC.exists(), "TypeScript, from `npm ci`")
    directory = tmp_path_factory.mktemp("app")
    (directory / "package.json").write_text('{"type": "module"}')
    run_command(CLIENT, npm, "pack", "--pack-destination", directory)
    run_command(directory, npm, "install", "--offline", "--no-audit", f"./metric-broker-client-{__version__}.tgz")
    return directory


def test_the_examples_type_check_and_run(app, domain, run_node):
    shutil.copy(Path(__file__).with_name("example.ts"), app)
    run_command(app, TSC, "--strict", "--module", "nodenext", "--target", "es2022", "example.ts")
    output = re.sub(r"\d{4}-\S+Z", "TIME", run_node(app / "example.js", domain))
    assert output == 2 * "000C:3E01 TIME 23.5\n000C:4F01 TIME 21.5\n000C:3E01 TIME 24\nstored 21.5 ok ok\n"


@pytest.mark.parametrize("page", [CLIENT / "README.md", PROJECT / "docs" / "javascript.md"], ids=lambda page: page.name)
def test_the_first_example_of_the_docs_runs(app, domain, run_node, page):
    code = re.search(r"```js\n(.*?)```", page.read_text(), re.DOTALL)[1]
    code = code.replace("'http://127.0.0.1:8750'", f"'{domain.url}', domain: '{domain.name}'")
    (app / "first.js").write_text(code.replace("METRIC_BROKER_KEY", "BROKER_KEY"))
    assert re.fullmatch(r"000C:4F01 \S+Z 21.5\n\[ 21.5 \]\n", run_node(app / "first.js", domain))


IN_THE_BROWSER = """async ({ baseUrl, domain, key, encoding }) => {
  const { DomainClient } = await import('/client/index.js');
  const { metricBroker } = new DomainClient({ baseUrl, domain, key });
  const socket = metricBroker.connect({ encoding });
  const next = (on) => new Promise((resolve) => on.call(socket, resolve));
  await Promise.all([socket.subGroup('000C'), next(socket.onReplayDone)]);
  socket.reconnect();
  const missed = metricBroker.publish([{ address: '000C:3701', y: 2n ** 64n - 1n }]);
  const [{ y }] = await Promise.all([next(socket.onMeas), missed]);
  await socket.close();
  return String(y);
}"""


@pytest.mark.parametrize("encoding", ["bytes", "json"])
def test_a_browser_runs_the_source_as_it_is_and_resumes(domain, encoding):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=require_chromium(), args=QUIET_CHROMIUM).new_page()
        page.route("**/client/*.js", lambda route: route.fulfill(path=CLIENT / route.request.url.split("/")[-1]))
        page.goto(f"{domain.url}/health")
        options = {"baseUrl": domain.url, "domain": domain.name, "key": domain.key, "encoding": encoding}
        assert page.evaluate(IN_THE_BROWSER, options) == str(2**64 - 1)
