"""python -m benchmarks [WHAT]"""

import argparse
from importlib import import_module

PEERS = ("eager", "compile", "cupy", "jax")
FAMILIES = ("formulas", "windows", "scatters")
# What each word runs: a module, its function, and the options that it takes.
COMMANDS = {
    "table": ("table", "run", ["only", "peers"]),
    "combine": ("table", "compare_combines", []),
    "calls": ("calls", "run", []),
    "sweep": ("sweep", "run", ["cases", "peers"]),
    "cliffs": ("cliffs", "run", ["families", "cases", "only", "peers", "seconds"]),
    "imaging": ("imaging", "run", ["only"]),
    "mode": ("modes", "run", []),
    "products": ("products", "run", ["only", "peers"]),
    "shapes": ("products", "sweep", []),
    "attention": ("attention", "run", ["only"]),
    "gradients": ("gradients", "run", ["only", "peers"]),
    "serving": ("serving", "run", ["only", "peers"]),
    "exports": ("exports", "run", []),
    "interfaces": ("interfaces", "run", ["only"]),
    "schedules": ("schedules", "run", ["only", "seconds"]),
    "plot": ("plot", "run", []),
    "cpu": ("cpu", "run", ["only"]),
    "cpu-attention": ("cpu_attention", "run", ["only"]),
}

parser = argparse.ArgumentParser(
    prog="python -m benchmarks", description="Time kgen beside the floor and its peers."
)
parser.add_argument("what", nargs="?", default="table", choices=COMMANDS)
parser.add_argument("--only", default="", help="time the workloads whose title has this text")
parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
parser.add_argument("--cases", type=int, help="how many cases `sweep` and `cliffs` draw")
parser.add_argument("--families", nargs="+", default=FAMILIES, choices=FAMILIES, help="what `cliffs` draws")
parser.add_argument(
    "--seconds", type=float, help="how long each workload is tuned, or `cliffs` compiles peers"
)
options = vars(parser.parse_args())
module, function, takes = COMMANDS[options["what"]]
getattr(import_module(f"benchmarks.{module}"), function)(*map(options.get, takes))
