#!/usr/bin/env bash
# Installs Debian's Prometheus and promtool in DIR/bin, for ARENA_TEST_PROGRAMS. Needs Debian and root.
# The package is only unpacked, because installing it would start a service.
set -euo pipefail
mkdir -p "${1:?usage: $0 DIR}/bin"
bin=$(realpath "$1/bin")
[[ -x $bin/prometheus && -x $bin/promtool ]] && exit 0

download_directory=$(mktemp -d)
trap 'rm -rf "$download_directory"' EXIT
cd "$download_directory"
apt-get update -qq
apt-get download -qq -o APT::Sandbox::User=root prometheus
dpkg-deb --extract prometheus_*.deb .
install usr/bin/prometheus usr/bin/promtool "$bin"
