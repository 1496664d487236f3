#!/bin/sh
# Runs a program with reproducer.c preloaded, which forces one order of its threads.
# The status is 1 if the fault shows, 0 if it does not, and 2 if nothing was tested.
here=$(cd "$(dirname "$0")" && pwd) && work=$(mktemp -d) || exit 2
trap 'rm -rf "$work"' EXIT
cc -shared -fPIC "$here/reproducer.c" -ldl -pthread -o "$work/reproducer.so" || exit 2
mkdir "$work/trial" && : >"$work/log" || exit 2

# SETTINGS
export REPRODUCER_LOG="$work/log" REGTEST_TRIAL_DIR="$work/trial"
timeout -s KILL "${seconds:?}" env LD_PRELOAD="$work/reproducer.so ${preload?}" "$@" </dev/null
status=$?

lost=$(awk '$1 == "table" { last[$2] = $3 } END { for (table in last) if (last[table] == "refused") print table }' "$work/log")
if ! grep -q held "$work/log"; then
    echo "nothing was tested: no thread came to the last hold, as in another build, or if the command sets LD_PRELOAD itself" >&2
    exit 2
elif [ -n "$lost" ]; then
    echo "FAULT: a table was lost: ${lost#*/}" >&2
elif grep -q crashed "$work/log"; then
    echo "FAULT: a process crashed" >&2
elif [ "$status" != 0 ]; then
    echo "FAULT: the status is $status (137 if it hung, and was killed)" >&2
elif ! sh -c "${check?}"; then
    echo "FAULT: the check failed" >&2
elif grep -q 'gave up' "$work/log"; then
    echo "nothing was tested: a hold gave up before the other thread came; raise PATIENCE_MS in reproducer.c" >&2
    exit 2
else
    exit 0
fi
exit 1
