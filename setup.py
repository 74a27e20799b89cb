"""Installing compiles nothing: the kernels in refimpl/csrc are built on first use. See pyproject.toml."""

from setuptools import setup

setup()
