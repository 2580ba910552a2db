import os
import subprocess
from pathlib import Path

import pytest

from tests.support.requirements import require_node


@pytest.fixture
def run_node():
    """Run a script against a Domain and return its output. An output line such as `broker: kill` is executed."""
    node = require_node()

    def run(script, domain=None, *arguments):
        command = [node, Path(__file__).parent / script, *arguments]
        env = dict(os.environ)
        if domain:
            env.update(BROKER_URL=domain.url, BROKER_DOMAIN=domain.name, BROKER_KEY=domain.key)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        lines = []
        with subprocess.Popen(command, env=env, text=True, **pipes) as process:
            try:
                for line in process.stdout:
                    lines.append(line)
                    print(line, end="")
                    if line.startswith("broker: "):
                        getattr(domain.server, line.split()[1])()
                        print("done", file=process.stdin, flush=True)
                assert process.wait() == 0
            finally:
                process.kill()
        return "".join(lines)

    return run
