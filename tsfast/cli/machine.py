"""The command that tests this machine."""


def check() -> None:
    """Check the parity and speed of every op on this machine."""
    from .check import run_check

    run_check()
