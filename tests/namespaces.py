"""Network namespaces, for tests of software that listens on every interface."""

import os
import shutil
import subprocess

import pytest

IP = shutil.which("ip", path=os.defpath + ":/usr/sbin:/sbin") or "ip"
_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]


def require(command, what):
    """Runs the command. If it fails the test is skipped, but never in CI."""
    try:
        subprocess.run(command, check=True)
    except (OSError, subprocess.CalledProcessError):
        if os.getenv("CI"):
            raise
        pytest.skip(f"needs Linux's network namespaces, {what}")


def isolated():
    """What to put before a command, so that it has only loopback and its processes end with it."""
    command = [*_UNSHARE, "sh", "-c", f'{IP} link set lo up && "$@"', "sh"]
    require([*command, "true"], "`unshare` and `ip`")
    return command
