# Sourced by every script here: strict mode, the repository root, and the compiler cache.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
unset MAKEFLAGS MAKELEVEL

# Every build lies two folders below its source, and ccache sees paths relative to that. So the
# kernels are compiled once for the editable install, the wheel and the C++ tests.
export CMAKE_CXX_COMPILER_LAUNCHER=ccache CCACHE_BASEDIR=$PWD CXX=${CXX:-g++}
export SKBUILD_CMAKE_DEFINE=JAX_BIASFC_WERROR=ON
# Most installed modules are never imported, and compiling them all takes longer than the download.
# Those that are imported must be cached, or each of the tests' processes would compile JAX again.
export PIP_COMPILE=false
unset PYTHONDONTWRITEBYTECODE

# What outlives a clone, beside ccache's objects. It is safe to delete.
cache=${XDG_CACHE_HOME:-$HOME/.cache}/jax_biasfc-ci
mkdir -p "$cache"/{passed,venvs,xla}
export MYPY_CACHE_DIR=$cache/mypy
# Most of the suite's time is XLA compiling the same programs as the last run did.
export JAX_COMPILATION_CACHE_DIR=$cache/xla JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0

# Sampled sweeps take other cases at each commit, so that all come up in time. SEED repeats a run.
commit=$(git rev-parse --short=7 HEAD 2>/dev/null || echo 0)
SEED=${SEED:-$((16#$commit))}

# Runs a test program, unless the same bytes have passed with these arguments on this kind of CPU.
once() {
  local key
  key=$({ cat "$1"; echo "${@:2}"; grep -m1 '^flags' /proc/cpuinfo; } | sha256sum | cut -c-32)
  if [[ -f $cache/passed/$key ]]; then
    echo "Unchanged since it passed: $*"
  else
    "$@" && touch "$cache/passed/$key"
  fi
}

# Prints the path of a Python version such as 3.12, from PATH or from pyenv.
find_python() {
  local locate='import sys; print(sys.executable)'
  "python$1" -c "$locate" 2>/dev/null && return
  PYENV_VERSION=$(pyenv latest "$1") pyenv exec python -c "$locate" && return
  echo "Python $1 is needed, on PATH or from pyenv." >&2
  return 1
}

# Prints where an environment is kept from run to run. The folder is named for all that decides what
# it holds. Usage: kept_venv NAME PYTHON [REQUIREMENT...]
kept_venv() {
  local key
  key=$("$2" - "${@:3}" <<'END' | sha256sum | cut -c-12
import sys, tomllib
file = tomllib.load(open("pyproject.toml", "rb"))
print(sys.executable, sys.version, sys.argv, file["build-system"], file["dependency-groups"])
print(file["project"]["dependencies"], file["project"]["optional-dependencies"])
END
  )
  echo "$cache/venvs/$1-$key"
}

# An isolated build installs jaxlib anew, and at a new path, where ccache cannot know its headers.
export CI_PIP_FLAGS="--no-build-isolation --check-build-dependencies"

# Brings the Makefile's environment up to date, on the oldest Python that we support, and puts it
# first on PATH. It is .venv, unless .ci/run has named a kept one.
use_venv() {
  local venv=${CI_VENV:-.venv}
  make --silent PYTHON="$(find_python 3.11)" "$venv/tools" "$venv/installed-test"
  # The test extra includes the demo's. `make demo` must not reinstall under the other jobs' feet.
  touch "$venv/installed-demo"
  PATH=$(realpath "$venv")/bin:$PATH
}
