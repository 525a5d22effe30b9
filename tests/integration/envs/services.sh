#!/usr/bin/env bash
# Make Redis, Prometheus and promtool available to the tests, and print the folders that hold them.
# Programs on PATH are used as they are. The tests start their own servers, so none is started here.
set -euo pipefail
dir=${GUARD_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/guard-telemetry}/services
PATH=$PATH:$dir/bin
programs=(redis-server prometheus promtool)
mkdir -p "$(dirname "$dir")"
exec 9>"$dir.lock"
flock 9

have_all() { for name in "${programs[@]}"; do command -v "$name" >/dev/null || return 1; done; }

from_debian() {
  # Debian starts a server as it installs it, on every address, unless this policy forbids that.
  [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null || return 1
  /usr/sbin/policy-rc.d prometheus start 2>/dev/null && return 1
  [ $? = 101 ] || return 1
  apt-get update -qq &&
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends redis-server prometheus
}

from_conda_forge() {
  command -v micromamba >/dev/null &&
    micromamba create -y -q -p "$dir" -c conda-forge redis-server prometheus
}

have_all || from_debian >&2 || from_conda_forge >&2 || true
if ! have_all; then
  echo "the tests need ${programs[*]} on PATH: install them, or install micromamba" >&2
  exit 1
fi
for name in "${programs[@]}"; do dirname "$(command -v "$name")"; done | sort -u | paste -sd:
