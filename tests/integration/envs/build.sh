#!/usr/bin/env bash
# Build the test environment NAME-VERSION, unless the cache has it, and print its folder.
# NAME.sh builds it and NAME-VERSION.txt pins it; a change to either builds it again.
set -euo pipefail
name=${1:?usage: build.sh NAME VERSION}
version=${2:?usage: build.sh NAME VERSION}
here=$(cd "$(dirname "$0")" && pwd)
cache=${GUARD_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/guard-telemetry}
dir=$cache/$name-$version
mkdir -p "$cache"

exec 9>"$dir.lock"
flock 9
recipe=$(cat "$here/$name.sh" "$here/$name-$version.txt" | sha256sum)
if [ "$(cat "$dir/recipe" 2>/dev/null)" != "$recipe" ]; then
  echo "building $name $version in $dir" >&2
  rm -rf "$dir"
  bash "$here/$name.sh" "$dir" "$version" >&2
  echo "$recipe" >"$dir/recipe"
fi
echo "$dir"
