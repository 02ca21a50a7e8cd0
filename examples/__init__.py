"""Upgrading someone else's model in one line. Run each as `python -m examples.<name>`."""
