#!/usr/bin/env bash
# Every table and figure of both papers. Running it again resumes.
#
#   bash reproduce.sh [quick|standard|paper] [--data DIR] [--out DIR] [--only TABLE] [--slurm PARTITION]
#   bash reproduce.sh test [pytest options]
#
# Other options are those of `python -m refimpl sweep`. PYTHON names the Python 3.15 that creates .venv.
set -euo pipefail
root=$(cd "$(dirname "$0")" && pwd)
python=$root/.venv/bin/python

mode=quick
case ${1-} in
  quick | standard | paper | test) mode=$1 && shift ;;
  -h | --help) sed -n '2,7s/^# \{0,1\}//p' "$0" && exit ;;
  "" | -*) ;;
  *) echo "error: the budget must be quick, standard or paper, got '$1'" >&2 && exit 2 ;;
esac

extras=test
if nvidia-smi --list-gpus >/dev/null 2>&1 || [[ " $*" == *" --slurm"* ]]; then
  extras=test,cuda # brings nvcc, which torch does not; a cluster's login node may have no GPU of its own
fi
requirements=$(echo "$extras" && cat "$root/pyproject.toml")
if [ "$requirements" != "$(cat "$root/.venv/installed" 2>/dev/null)" ]; then
  "${PYTHON:-python3}" -m venv "$root/.venv"
  PIP_DISABLE_PIP_VERSION_CHECK=1 "$python" -m pip install --editable "$root[$extras]" >&2
  echo "$requirements" >"$root/.venv/installed"
fi

if [ "$mode" = test ]; then
  cd "$root" && exec "$python" -m pytest "$@"
fi
"$python" -P -m refimpl build || echo "continuing with plain PyTorch" >&2
exec "$python" -P -m refimpl sweep "$mode" "$@"
