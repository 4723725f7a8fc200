import os

from setuptools import setup

# The Makefile runs CMake itself, in a folder that it keeps, so that a change rebuilds only what it touches.
setup(cmake_source_dir=None if os.environ.get("ROTSYM_SKIP_BUILD") else ".")
