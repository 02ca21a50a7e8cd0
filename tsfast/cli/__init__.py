"""The `tsfast` command. Results go to standard output, and progress to standard error.

Each command imports what it needs when it runs, so that --help answers at once.
"""

import io
import os
import sys

import typer

from . import forecasting, machine, runs, tasks
from .options import with_groups

app = typer.Typer(
    help="Train time-series Transformers on custom kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    forecasting.demo,
    forecasting.train,
    forecasting.predict,
    forecasting.backtest,
    runs.evaluate,
    runs.export,
    tasks.pretrain,
    tasks.finetune,
    tasks.detect,
    machine.check,
):
    app.command()(with_groups(command))


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    try:
        app(prog_name="tsfast")
    except (ValueError, OSError, MemoryError, RuntimeError) as error:
        message = " ".join(str(error).split())
        if os.environ.get("TSFAST_TRACEBACK"):
            raise
        if isinstance(error, MemoryError) or "allocate memory" in message or "of memory" in message:
            message = (
                "out of memory; try a smaller --batch-size, or --accumulate and --checkpointing"
            )
        elif isinstance(error, RuntimeError):
            raise
        sys.exit(f"error: {message}")
