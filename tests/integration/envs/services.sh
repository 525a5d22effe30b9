#!/usr/bin/env bash
# Make Redis, Prometheus and promtool available to the tests, and print the folders that hold them.
# Programs on PATH are used as they are. Debian's server packages are only unpacked: installing
# them would start servers, and the tests start their own.
set -euo pipefail
dir=${GUARD_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/guard-telemetry}/services
PATH=$PATH:$dir/usr/bin:$dir/conda/bin
programs=(redis-server prometheus promtool)
mkdir -p "$dir"
cd "$dir"
exec 9>"$dir.lock"
flock 9

have() { for name; do command -v "$name" >/dev/null || return 1; done; }
is_root_on_debian() { have apt-get && [ "$(id -u)" = 0 ]; }
unpack() { have apt-get && apt-get download -qq "$1" && dpkg-deb -x "$1"_*.deb . && rm "$1"_*.deb; }

redis_from_debian() {
  # The server is the same program as this checker, under another name.
  is_root_on_debian &&
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends redis-tools &&
    mkdir -p usr/bin && ln -sf /usr/bin/redis-check-rdb usr/bin/redis-server
}
redis_from_conda_forge() {
  have micromamba && micromamba create -y -q -p "$dir/conda" -c conda-forge redis-server
}

if ! have "${programs[@]}"; then
  {
    ! is_root_on_debian || apt-get update -qq || true
    have redis-server || redis_from_debian || redis_from_conda_forge || true
    have prometheus promtool || unpack prometheus || true
    have promtool || unpack promtool || true # a package of its own in newer releases
  } >&2
fi
if ! have "${programs[@]}"; then
  echo "the tests need ${programs[*]} on PATH, and they could not be installed" >&2
  exit 1
fi
for name in "${programs[@]}"; do dirname "$(command -v "$name")"; done | sort -u | paste -sd:
