"""Run rebatch's own benchmarks: python -m benchmarks [NAME...]"""

import argparse
import tempfile
from pathlib import Path

from benchmarks import (
    applying,
    cores,
    lengths,
    limit,
    memory,
    scaling,
    series,
    speed,
    stepping,
    streams,
)
from rebatch import host

BENCHMARKS = {
    "sonic": speed.sonic,
    "families": speed.families,
    "limit": limit.fractions_of_the_limit,
    "reported": speed.reported,
    "overhead": stepping.overhead,
    "lengths": lengths.sentences,
    "streams": streams.decoder_step,
    "threads": cores.threads,
    "gpu": stepping.gpu,
    "nodes": scaling.nodes,
    "planning": scaling.planning,
    "series": series.one_more_checkpoint,
    "apply": applying.memory_and_speed,
    "large": scaling.large,
    "memory": memory.verification,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "names",
    nargs="*",
    metavar="NAME",
    help=f"the benchmarks to run (default: all): {', '.join(BENCHMARKS)}",
)
names = parser.parse_args().names or list(BENCHMARKS)
if unknown := set(names) - set(BENCHMARKS):
    parser.error(f"no such benchmark: {', '.join(unknown)}")
print(f"{host.cpu_model()}, {host.usable_threads()} cores")
for name in names:
    with tempfile.TemporaryDirectory(prefix="rebatch-benchmark-") as folder:
        print(f"\n{name}: {BENCHMARKS[name].__doc__}", flush=True)
        BENCHMARKS[name](Path(folder))
