#!/usr/bin/env bash
# For a multi-node run, set PORT, NNODES, NODE_RANK and MASTER_ADDR.
[ $# -ge 3 ] || { echo "usage: $0 CONFIG CHECKPOINT PROCESSES [options of test.py]" >&2; exit 2; }
tools=$(dirname "$0")
source "$tools/find_python.sh"
exec "$PYTHON" "$tools/test.py" "$1" "$2" --nproc "$3" "${@:4}"
