#!/usr/bin/env bash
# Runs the tests that need a GPU, on each transport that NCCL offers here. Ranks take a GPU each
# while there are enough, and nothing else should be on those.
# The candle adapter's run too if nvcc is installed, and those under mpirun if mpicc is.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

status=0
run() { cargo test --no-fail-fast "$@" || status=1; }

collectives() {
    echo "== ${TEST_RANKS:-processes} over $TEST_TRANSPORT" >&2
    run -p ebbtide-tests -- --ignored --test-threads 5 ::cuda
    [[ ${TEST_RANKS:-} == threads ]] && return
    run -p ebbtide-tests -- --ignored --nocapture ranks_that_are_killed
    run -p ebbtide --test cuda -- --ignored
}

TEST_TRANSPORT=sockets collectives
# The tests have up to four ranks.
if (($(nvidia-smi --list-gpus | wc -l) >= 4)) ||
    cargo run --quiet -- doctor --ranks 2 --share-gpu --transport p2p >/dev/null; then
    TEST_TRANSPORT=p2p collectives
    TEST_TRANSPORT=p2p TEST_RANKS=threads collectives
else
    echo "$0: P2P was not tested, and most faults hide without it" >&2
    status=1
fi
run -p ebbtide-preload -- --ignored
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
