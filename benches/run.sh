#!/usr/bin/env bash
# Builds the peer allocators and measures ebbtide beside them. Arguments go to `peers`; try --help.
# Run it from the repository's root. peers/build.sh lists what the build needs.
set -euo pipefail

benches/peers/build.sh target/peers
exec cargo run --release -p ebbtide-benches --bin peers -- "$@"
