"""python -m benchmarks [table | sweep | combine | mode | products | shapes]"""

import argparse
from pathlib import Path

from benchmarks import modes, products, sweep, table

parser = argparse.ArgumentParser(
    prog="python -m benchmarks", description="Time kgen beside the floor and its peers."
)
parser.add_argument(
    "what", nargs="?", default="table", choices=["table", "sweep", "combine", "mode", "products", "shapes"]
)
parser.add_argument("--only", default="", help="time the workloads whose title has this text")
parser.add_argument("--peers", nargs="*", default=table.PEERS, choices=table.PEERS)
parser.add_argument("--cases", type=int, default=200, help="how many cases the sweep draws")
parser.add_argument("-o", "--output", type=Path, help="a folder for the sweep's figures and plot")
options = parser.parse_args()
if options.what == "table":
    table.run(options.only, options.peers)
elif options.what == "sweep":
    sweep.run(options.cases, options.peers, options.output)
elif options.what == "mode":
    modes.run()
elif options.what == "products":
    products.run(options.only, options.peers)
elif options.what == "shapes":
    products.sweep()
else:
    table.compare_combines()
