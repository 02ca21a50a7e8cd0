"""`python -m bench NAME ...` calls `main(argv)` of the module NAME."""

import ast
import importlib
import sys
from pathlib import Path

_RENAMED = {"gpu_run": "gpu"}


def _commands() -> dict[str, tuple[str, str]]:
    """Each one's module and summary. Nothing is imported: some must set up Triton first."""
    found = {}
    for path in sorted(Path(__file__).parent.glob("[a-z]*.py")):
        source = ast.parse(path.read_text(encoding="utf-8"))
        if any(isinstance(node, ast.FunctionDef) and node.name == "main" for node in source.body):
            summary = (ast.get_docstring(source) or "").partition("\n")[0]
            found[_RENAMED.get(path.stem, path.stem)] = path.stem, summary
    return found


def main() -> int:
    commands, (name, *argv) = _commands(), sys.argv[1:] or [""]
    if name in commands:
        module, _ = commands[name]
        return importlib.import_module(f"bench.{module}").main(argv) or 0
    print("usage: python -m bench COMMAND [--help]\n")
    for command, (_, summary) in commands.items():
        print(f"  {command:12}{summary}")
    return 0 if name in ("-h", "--help") else 2


if __name__ == "__main__":
    sys.exit(main())
