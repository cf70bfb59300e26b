#!/usr/bin/env bash
# Runs the tests that need a GPU. They use the first visible one, and nothing else should be on it.
# The candle adapter's run too if nvcc is installed, and those under mpirun if mpicc is.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

status=0
run() { cargo test --no-fail-fast "$@" || status=1; }

run -p ebbtide --test cuda -- --ignored
run -p ebbtide-tests -- --ignored --test-threads 5 ::cuda
run -p ebbtide-tp -p ebbtide-examples --lib --tests --examples -- --ignored
if command -v mpicc >/dev/null; then
    run -p ebbtide-cli --features mpi -- --ignored
else
    run -p ebbtide-cli -- --ignored
fi
if command -v nvcc >/dev/null; then
    run -p ebbtide-candle --features cuda -- --ignored
fi
exit "$status"
