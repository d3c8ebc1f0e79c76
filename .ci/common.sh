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

# Prints the path of a Python version such as 3.12, from PATH or from pyenv.
find_python() {
  local locate='import sys; print(sys.executable)'
  "python$1" -c "$locate" 2>/dev/null && return
  PYENV_VERSION=$(pyenv latest "$1") pyenv exec python -c "$locate" && return
  echo "Python $1 is needed, on PATH or from pyenv." >&2
  return 1
}

# Brings .venv up to date, on the oldest Python that we support, and puts it first on PATH.
use_venv() {
  make --silent PYTHON="$(find_python 3.11)" .venv/installed-test .venv/tools
  # The test extra includes the demo's. `make demo` must not reinstall under the other jobs' feet.
  touch .venv/installed-demo
  PATH=$PWD/.venv/bin:$PATH
}
