"""The durability tests at full length: `python -m tests.durability.long_run [PART ...]`."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from tests.durability import kills, many_connections, simulation, soak


def _format_counts(counts):
    return "; ".join(f"{name}: {count:,}" for name, count in sorted(counts.items()))


def _run_simulation(directory, options):
    counts = Counter()
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        counts += simulation.run_seed(seed) + Counter(seeds=1)
        if counts["seeds"] % 500 == 0 or counts["seeds"] == options.seeds:
            print(f"  {_format_counts(counts)}")


def _run_every_commit(directory, options):
    seeds = range(options.first_seed, options.first_seed + options.exhaustive_seeds)
    print(f"  seeds: {len(seeds):,}; crashes: {sum(map(simulation.run_with_crash_at_every_commit, seeds)):,}")


def _run_kills(directory, options):
    print(f"  {_format_counts(kills.run(directory, options.kills, options.first_seed))}")


def _run_connections(directory, options):
    many_connections.run(directory, options.connections, options.mqtt_connections)


def _run_soak(directory, options):
    print(f"  {_format_counts(soak.run(directory, 60 * options.minutes))}")


PARTS = {
    "simulation": _run_simulation,
    "every-commit": _run_every_commit,
    "kills": _run_kills,
    "connections": _run_connections,
    "soak": _run_soak,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default all")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=10_000)
    parser.add_argument("--exhaustive-seeds", type=int, default=20)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--connections", type=int, default=10_000)
    parser.add_argument("--mqtt-connections", type=int, default=5_000)
    parser.add_argument("--minutes", type=float, default=30)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}: choose from {', '.join(PARTS)}")
    for part in options.parts or PARTS:
        print(f"{part}:")
        with tempfile.TemporaryDirectory() as directory:
            PARTS[part](Path(directory), options)
        print(f"{part}: passed")


if __name__ == "__main__":
    main()
