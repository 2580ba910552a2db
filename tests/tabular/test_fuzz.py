"""A corrupted file is imported or gets a BrokerError: never another exception, and never a warning from NumPy."""

import contextlib
import os
import random

import pytest

from metric_broker.client import BrokerError
from metric_broker.tabular.importer import import_files
from metric_broker.tabular.options import ImportOptions
from metric_broker.tabular.tag_settings import read_settings_csv
from tests.tabular.harness import A, B
from tests.tabular.test_influx_files import ANNOTATED_CSV, EQUIVALENT_LINES

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "30"))
SAMPLES = {
    "wide": f'Title\ntime,flow [l/s],pump,level,note\n,l/s,,m,\n{A},12.5,RUNNING,1 m,\n{B},0,STOPPED,2 m,"a, b"\n',
    "long": "id;time;value;unit\n" + "".join(f"s{n % 2};14.04.2025 10:0{n};{n},5;°C\n" for n in range(4)),
    "curve": "x\tload\tok\n0\t1.5\ttrue\n0.5\t9007199254740993\tfalse\n",
    "export": f'x,address,name,y,settings\n{A},000C:4100,a,1,"{{""texts"":{{""1"":""ON""}}}}"\n0.5,000C:6F00,,2,\n',
    "annotated": ANNOTATED_CSV,
    "dump": f"# DML\n# CONTEXT-DATABASE:plant\n{EQUIVALENT_LINES}\n",
    "settings": "address,name,max_gap,label:site\n000C:4F00,a,1.5,A\n000C:4F01,b,10m,\n",
}
TOKENS = [*',;\t\n\r"\\ =#-.e0\0', "", "1e999", "nan", "-9999", "9" * 25, "\n\n", "°", "GMT+99", "Europe/X", A]


def mutate(text, rng):
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(text) + 1)
        text = text[:start] + rng.choice(TOKENS) + text[start + rng.choice([0, 1, 1, 3, 20, 200]) :]
    return text


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kind", SAMPLES)
def test_a_corrupted_file_raises_only_broker_errors(files, kind):
    with files.connect() as client:
        for seed in range(ROUNDS):
            path = files.write(content := mutate(SAMPLES[kind], random.Random(seed)))
            options = ImportOptions(group=files.group, skip_bad_rows=seed % 2 == 0)
            try:
                with contextlib.suppress(BrokerError):
                    read_settings_csv(path) if kind == "settings" else import_files(
                        client, [path], options, dry_run=True
                    )
            except Exception as error:
                error.add_note(f"Seed {seed}: {content!r}")
                raise
