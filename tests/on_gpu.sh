#!/usr/bin/env bash
# Everything that needs a GPU: build, test, sanitize, train every method, and time the losses and the training step.
# It writes out/benchmark.json, and takes the options of tests/benchmarks/run.py. Without a GPU it rehearses on the CPU.
# PYTHON names an interpreter that has the `test` extra; the default is the one that `bash reproduce.sh test` installs.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
export REFIMPL_CACHE=${REFIMPL_CACHE:-$PWD/.pytest_cache/refimpl}
exec "${PYTHON:-.venv/bin/python}" tests/benchmarks/run.py --checks "$@"
