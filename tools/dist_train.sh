#!/usr/bin/env bash
# For a multi-node run, set PORT, NNODES, NODE_RANK and MASTER_ADDR.
[ $# -ge 2 ] || { echo "usage: $0 CONFIG PROCESSES [options of train.py]" >&2; exit 2; }
tools=$(dirname "$0")
source "$tools/find_python.sh"
exec "$PYTHON" "$tools/train.py" "$1" --nproc "$2" "${@:3}"
