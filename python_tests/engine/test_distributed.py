import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ogl_ext import run_search
from ogl_ext.errors import InputError


def test_two_ranks_agree_and_one_writes(tiny_search, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = tiny_search | {"method": "ogl"}
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    printed = subprocess.run(
        [
            *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
            *("--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"),
            *(Path(__file__).with_name("two_ranks.py"), tmp_path, json.dumps(settings)),
        ],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert printed.returncode == 0, printed.stderr
    leader, other = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert len(leader["states"]) == 5 * 6  # supernet, two trials, and two retrainings
    torch.testing.assert_close(leader["states"], other["states"], rtol=0, atol=0)
    assert len(leader["images"][0]) == 8
    assert not torch.equal(leader["images"][0], other["images"][0])
    for name in ("result", "stopped_after", "refusal"):
        assert leader[name] == other[name]
    assert (leader["stopped_after"], other["folders"]) == (2, 0)
    assert printed.stdout.count("Result\n") == 2
    assert sum(entry["images"] for entry in leader["result"]["per_class"]) == 18
    models = [(tmp_path / run / "model.safetensors").read_bytes() for run in ("search", "retrain")]
    assert models[0] == models[1]
    with pytest.raises(InputError, match="2 processes, not 1"):
        run_search(out=tmp_path / "search", resume=True)
