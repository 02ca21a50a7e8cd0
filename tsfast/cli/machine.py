"""The command that tests this machine."""

from typing import Annotated

import typer

from .options import Device

Tune = Annotated[
    bool, typer.Option("--tune", help="First time tiles on this GPU, and keep the fastest.")
]


def check(device: Device = None, tune: Tune = False) -> None:
    """Check the parity and speed of every op on this machine."""
    from .check import run_check

    run_check(device, tune)
