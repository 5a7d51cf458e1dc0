# What the scripts that prepare an engine's environment share. They take DIR [VENV].
#
# What the engine needs is installed in DIR. The rest, torch above all, is borrowed from VENV, the
# environment that python-env prepares, which is left as it is. It is redone only when the script
# or VENV's place changes.
if [ $# -lt 1 ] || [ $# -gt 2 ]; then
	echo "usage: $0 DIR [VENV]" >&2
	exit 2
fi
scripts=$(dirname "$0")
dir=$(realpath -m "$1")
venv=$(realpath -m "${2:-${XDG_CACHE_HOME:-$HOME/.cache}/kvpager/venv}")

packages_of() {
	"$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
}

# Ends the script if DIR is ready, and otherwise starts the environment for the engine named.
begin() {
	[ -x "$venv/bin/python" ] || "$scripts/python-env" "$venv"
	borrowed=$(packages_of "$venv")
	stamp="$(cksum <"$0") $borrowed"
	[ "$(cat "$dir/engine.stamp" 2>/dev/null)" = "$stamp" ] && exit 0

	echo "kvpager: setting up $1 in $dir" >&2
	rm -f "$dir/engine.stamp"
	"$venv/bin/python" -m venv --without-pip "$dir"
	echo "$borrowed" >"$(packages_of "$dir")/borrowed.pth"
}

# pip shadows borrowed packages and never removes them, so its notes on conflicts do not apply.
pip_install() {
	"$dir/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile \
		--no-warn-conflicts "$@"
}

finish() {
	echo "$stamp" >"$dir/engine.stamp"
}
