#!/usr/bin/env bash
# Runs the GPU tests and the whole comparison on this node, and writes one report.
#
#   launch/validate.sh 8                  # 8 GPUs; writes ebbtide-report/report.md
#   launch/validate.sh 2 --share-gpu      # further arguments go to each ebbtide command
#
# REPORT    the folder for the report, with its JSON and HTML files (default: ebbtide-report)
# EBBTIDE   a binary to use (default: build one)
# MODEL, TOKENS, LARGEST   the shape (llama-3.1-8b, 32768) and the largest all-reduce (1G)
# EXPERTS   a mixture of experts, of which 4 layers run (mixtral-8x7b, or none if MODEL is set)
# TESTS=no  leaves out the tests, which kill, freeze and abort ranks, register pools and capture
set -uo pipefail

if (($# < 1)) || [[ ! $1 =~ ^[1-9][0-9]*$ ]]; then
    echo "usage: $0 GPUS [ARGUMENT...]" >&2
    exit 2
fi
ranks=(--ranks "$@")
root=$(realpath "$(dirname "$0")/..")
folder=${REPORT:-ebbtide-report}
report=$folder/report.md

if [[ -z ${EBBTIDE:-} ]]; then
    (cd "$root" && cargo build --release --target-dir target) || exit
    EBBTIDE=$root/target/release/ebbtide
fi
mkdir -p "$folder" || exit
printf '# ebbtide on %s ranks\n\n%s, %s\n' "$1" "$("$EBBTIDE" --version)" "$(date -u +%F)" >"$report" || exit

failed=()
section() {
    local title=$1
    shift
    echo "== $title" >&2
    printf '\n## %s\n\n' "$title" >>"$report"
    # Indented, so that no output can be taken for Markdown.
    if ! "$@" 2>&1 | sed 's/^/    /' >>"$report"; then
        failed+=("$title")
        printf '\n**This step failed.**\n' >>"$report"
    fi
}
compare() {
    local name=$1
    shift
    section "compare: $name" "$EBBTIDE" compare "${ranks[@]}" --model "${MODEL:-llama-3.1-8b}" \
        --json "$folder/$name.json" --html "$folder/$name.html" "$@"
}

section "Machine" "$EBBTIDE" doctor "${ranks[@]}"
if command -v nvidia-smi >/dev/null; then
    section "Topology" nvidia-smi topo -m
fi
[[ ${TESTS:-yes} == no ]] || section "GPU tests" "$root/launch/gpu-tests.sh"
compare projection --workload projection --tokens "${TOKENS:-32768}" --steps 5
compare block --workload block --tokens "${TOKENS:-32768}" --steps 5
compare decode --workload block --tokens 8 --steps 20
compare decode-graph --workload block --tokens 8 --steps 20 --graph
# Large enough for NCCL to register its buffers, if it were allowed to.
compare prefill-graph --workload block --tokens 4096 --layers 4 --steps 3 --graph
section "all-reduce" "$EBBTIDE" all-reduce "${ranks[@]}" -b 8 -e "${LARGEST:-1G}" -f 8 \
    --json "$folder/all-reduce.json"
if [[ -n ${EXPERTS:-} || -z ${MODEL:-} ]]; then
    MODEL=${EXPERTS:-mixtral-8x7b} compare experts --workload block --tokens "${TOKENS:-32768}" \
        --layers 4 --steps 5 --modes inplace,reduce-scatter,expert-parallel
fi
registrations=(0 1)
if [[ $("$EBBTIDE" all-reduce "${ranks[@]}" -b 8 -e 8 -R 2 2>&1) == *"windows need NCCL"* ]]; then
    printf '\n## Windows\n\nNot run: this NCCL is too old.\n' >>"$report"
else
    compare window --workload block --tokens 8 --steps 20 --graph --modes inplace,window
    registrations+=(2)
fi
for registration in "${registrations[@]}"; do
    section "all-reduce in a graph, -R $registration" "$EBBTIDE" all-reduce "${ranks[@]}" \
        -b 8K -e 256K -f 2 -G 10 -R "$registration" --json "$folder/all-reduce-R$registration.json"
done

echo "The report is $report" >&2
if ((${#failed[@]} > 0)); then
    printf 'failed: %s\n' "${failed[@]}" >&2
    exit 1
fi
