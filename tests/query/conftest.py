from contextlib import closing, nullcontext

import pytest

from metric_broker.store.database.data_directory import DataDirectory
from tests.durability.harness import patch_all_sizes
from tests.query.samples import SampleStore, SimulatedStore


@pytest.fixture
def store(tmp_path):
    with closing(DataDirectory(tmp_path).open_database()) as database:
        yield SampleStore(database)


@pytest.fixture(params=["simulated reader", "small pages", "real pages"])
def samples(request):
    """Return a generator of seeded series, each with its RNG. After a failure, the last seed printed reproduces it."""
    store = SimulatedStore() if request.param == "simulated reader" else request.getfixturevalue("store")
    seeds = {"simulated reader": range(56), "small pages": range(56, 84), "real pages": (1, 7, 12, 18)}[request.param]

    def generate_samples(**options):
        for seed in seeds:
            print("seed", seed)
            yield store.generate_sample(seed, 18_000 if request.param == "real pages" else 150, **options)

    with patch_all_sizes() if request.param == "small pages" else nullcontext():
        yield generate_samples
