"""`python tests/simulation --seeds 10000` runs seeds, and `--seed 17 --verbose` tells the story of one."""

import argparse
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parent.parent)

from simulation import SimulationFailed, simulate  # noqa: E402

BATCH = 100


def run_batch(seeds, cluster):
    happened, failures = Counter(), []
    for seed in seeds:
        try:
            happened += simulate(seed, cluster=cluster).happened
        except SimulationFailed as failure:
            failures.append(str(failure))
    return happened, failures


def main():
    parser = argparse.ArgumentParser(prog="python tests/simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes share them")
    parser.add_argument("--seed", type=int, help="run this seed alone")
    parser.add_argument("--verbose", action="store_true", help="with --seed, print all that happens")
    parser.add_argument("--cluster", action="store_true", help="add worker nodes, each with its own log")
    options = parser.parse_args()
    if options.seed is not None:
        report = simulate(options.seed, tell=print if options.verbose else None, cluster=options.cluster)
        print("digest", report.digest)
        return 0
    seeds, began = range(options.first, options.first + options.seeds), time.monotonic()
    happened, failed = Counter(), 0
    with ProcessPoolExecutor(options.jobs) as pool:
        batches = [seeds[start : start + BATCH] for start in range(0, len(seeds), BATCH)]
        run = partial(run_batch, cluster=options.cluster)
        for counts, failures in (pool.map if options.jobs > 1 else map)(run, batches):
            happened += counts
            failed += len(failures)
            for failure in failures:
                print(failure, flush=True)
    print(", ".join(f"{name}: {count:,}" for name, count in sorted(happened.items())))
    print(f"{len(seeds):,} seeds, {failed:,} failed, {time.monotonic() - began:.1f} s")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
