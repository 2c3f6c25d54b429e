import json
import os
import subprocess
import sys

import pytest
from server.rig import HERMES

from forerun import LLM
from forerun.server.limits import ServerLimits
from forerun.server.protocols import endpoints
from forerun.server.protocols.sampled import Sampled

# Validity is not held to the spec: null passes for any field, and a prompt that fits it may be too long.
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def test_the_spec_lists_every_route_and_says_which_need_the_key(serve):
    paths = serve(api_key="k").http.get("/openapi.json", headers={"x-api-key": "k"}).json()["paths"]
    assert {x.path.replace(":path", "") for x in endpoints()} | {"/health", "/metrics"} == set(paths)
    assert [path for path, item in paths.items() if "security" not in next(iter(item.values()))] == [
        "/health"
    ]


def sharing_out_the_samplers(spec):
    """Many bodies inherit the sampling fields, so each field is fuzzed in one, and each body keeps some."""
    shared = Sampled.model_json_schema()["properties"]
    bodies = [x["properties"] for x in spec["components"]["schemas"].values() if "properties" in x]
    bodies = [x for x in bodies if "xtc_threshold" in x]
    for turn, (name, schema) in enumerate(shared.items()):
        alike = [x for x in bodies if x.get(name) == schema]  # a body may have its own field of that name
        for fields in alike[: turn % len(alike)] + alike[turn % len(alike) + 1 :]:
            del fields[name]
    return spec


@pytest.mark.slow
def test_schemathesis_finds_no_fault(serve, tiny_folder, tmp_path):
    llm = LLM(tiny_folder, threads=1, draft="lookup", draft_rows=2, context=96, chat_template=HERMES)
    server = serve(llm, limits=ServerLimits(n=3))
    flags = f"--checks {CHECKS} --generation-deterministic --max-examples 15 --phases coverage,fuzzing"
    spec = sharing_out_the_samplers(server.http.get("/openapi.json").json())
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    flags += f" --url {server.url}"
    command = [sys.executable, "-m", "schemathesis.cli", "run", "spec.json", *flags.split()]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=tmp_path, env=os.environ | {"no_proxy": "*"}
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert server.http.get("/health").status_code == 200
