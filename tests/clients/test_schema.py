"""Calls made up from our OpenAPI document, valid and not, get the replies that it describes."""

import subprocess
import sys
from pathlib import Path

from server import serve

CHECKS = "not_a_server_error,content_type_conformance,response_schema_conformance"


def test_no_call_is_a_server_error(tmp_path: Path) -> None:
    # Little room, so that replies without a limit stay short.
    with serve("--max-total-tokens", "40", "--max-client-batch-size", "2") as (url, log):
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{url}/api-doc/openapi.json"]
        command += ["--checks", CHECKS, "--phases", "examples,fuzzing", "--max-examples", "20"]
        command += ["--generation-deterministic", "--suppress-health-check", "all"]
        subprocess.run(command, cwd=tmp_path, check=True)
    # A stream fails under status 200.
    assert not [line for line in log if " ERROR " in line or "panicked at" in line]
