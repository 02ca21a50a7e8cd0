"""Two import packages from one tree. `kernels/` is no package: Hugging Face owns that name."""

from setuptools import find_packages, setup

setup(
    packages=find_packages(include=["tsfast", "tsfast.*"]) + find_packages("kernels"),
    package_dir={"tsfast": "tsfast", "tsfast_kernels": "kernels/tsfast_kernels"},
    package_data={"": ["py.typed", "*.safetensors"]},
)
