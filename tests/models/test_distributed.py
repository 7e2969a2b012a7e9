"""The cases of ranks.py, on two gloo ranks on loopback. One pair of processes runs them all."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.models.ranks import CASES, QWEN3
from tools import PROJECT_ROOT


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    QWEN3.build("cpu").save_pretrained(folder / "model")
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.models.ranks", rank, folder],
            cwd=PROJECT_ROOT,
            env={**environment, "RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


@pytest.mark.skipif(
    torch.version.cuda is not None, reason="a CUDA build of torch makes the libraries shard onto GPUs"
)
@pytest.mark.parametrize("case", CASES)
def test_two_ranks(failures, case):
    for rank in failures:
        assert rank[case] is None, rank[case]
