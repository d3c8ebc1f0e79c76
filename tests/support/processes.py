"""Runs Python code in a fresh process."""

import os
import subprocess
import sys


def python(*arguments, **variables):
    """What `python *arguments` prints. It must succeed, and a deadlock ends in a timeout."""
    command, environment = [sys.executable, *map(str, arguments)], os.environ | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
