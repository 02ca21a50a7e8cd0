"""The `tsfast` command. Results go to standard output, and progress to standard error."""

import os
import sys

from .commands import app


def main() -> None:
    try:
        app(prog_name="tsfast")
    except (ValueError, OSError, MemoryError, RuntimeError) as error:
        message = " ".join(str(error).split())
        if (
            isinstance(error, MemoryError)
            or "allocate memory" in message
            or "out of memory" in message
        ):
            message = (
                "out of memory; try a smaller --batch-size, or --accumulate and --checkpointing"
            )
        elif isinstance(error, RuntimeError) or os.environ.get("TSFAST_TRACEBACK"):
            raise
        sys.exit(f"error: {message}")
