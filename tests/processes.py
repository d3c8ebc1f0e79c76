"""Runs Python code in a fresh process."""

import subprocess
import sys


def python(*arguments):
    """What `python *arguments` prints. It must succeed, and a deadlock ends in a timeout."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout
