"""Prints the oldest declared version of each dependency, as requirements for pip."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

# torch is gigabytes to install, and the oldest Triton has tests of its own.
LEFT_AS_INSTALLED = ("torch", "triton")

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for line in (*project["dependencies"], *project["optional-dependencies"]["test"]):
    requirement = Requirement(line)
    for bound in requirement.specifier:
        if bound.operator == ">=" and requirement.name not in LEFT_AS_INSTALLED:
            print(f"{requirement.name}=={bound.version}")
