#!/usr/bin/env bash
# Usage: ci/with-loopback.sh COMMAND...
# Runs the command with no network but loopback, and ends whatever it leaves running.
# Ray and vLLM would probe a public address, and torchrun would listen on every one.
set -euo pipefail
if [ $$ != 1 ]; then
    exec unshare --net --pid --mount-proc --uts --fork --kill-child "$0" "$@"
fi

hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo # With no second address, name lookups fail.
"$@"
