"""The manual's config file on a real Ray cluster, in namespaces that hold only loopback and end with it."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import tiny
import yaml
from namespaces import isolated

TESTS = Path(__file__).parents[2]
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it finds its address by a route to a public one
}
PATIENT = {
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "60",  # or a busy machine would move conversations
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120",  # or it would end a proxy that is slow to start
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "120",
}


@pytest.mark.slow
def test_two_replicas_serve_route_and_outlive_the_loss_of_one(tmp_path):
    command = isolated()
    [text] = re.findall(r"```yaml\n(.*?)```", (TESTS.parent / "docs/cluster.md").read_text(), re.DOTALL)
    config = yaml.safe_load(text)
    folder = tiny.write_folder(tmp_path / "tiny", max_position_embeddings=1 << 20)
    config["applications"][0]["args"] |= {"model": str(folder), "draft": "off", "spill_at": 2}
    (tmp_path / "forerun.yaml").write_text(yaml.safe_dump(config))
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # or it asks the clouds' metadata addresses
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= QUIET | PATIENT | {"HOME": str(tmp_path), "FORERUN_API_KEY": "key"}
    with tempfile.TemporaryDirectory() as short:  # a socket's path holds about 100 bytes
        script = [sys.executable, Path(__file__).with_name("visit.py"), tmp_path / "forerun.yaml", short]
        done = subprocess.run([*command, *script], env=env, capture_output=True, text=True, timeout=550)
    assert done.returncode == 0, done.stderr[-8000:]
    assert done.stdout.endswith("all is well\n")
