"""`python -m bench`."""

import argparse
import importlib
import sys
from pathlib import Path

from . import ROOT


def main() -> int:
    """`python -m bench NAME ...` calls `main(argv)` of the module NAME."""
    name = "".join(sys.argv[1:2])
    name = {"gpu": "gpu_run"}.get(name, name)
    source = ROOT / "bench" / f"{name}.py"
    if source.exists() and "\ndef main(" in source.read_text():
        return importlib.import_module(f"bench.{name}").main(sys.argv[2:]) or 0
    parser = argparse.ArgumentParser(
        prog="python -m bench", description="`make bench` times ops and models."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, text in (
        ("interfaces", "time layers, commands and first calls"),
        ("accuracy", "train on public data"),
    ):
        own = commands.add_parser(name, help=text)
        own.add_argument("--rows", type=Path, default=Path("runs/bench/rows.jsonl"))
        own.add_argument("--only", default="", help="rows whose names start so")
    own.add_argument("data", type=Path, help="the folder of the data files")
    args = parser.parse_args()
    if args.command == "accuracy":
        from . import accuracy

        accuracy.run(args.data, args.rows, args.only)
    else:
        from . import interfaces

        interfaces.run(args.rows, args.only)
    return 0


if __name__ == "__main__":
    sys.exit(main())
