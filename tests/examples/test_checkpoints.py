"""What the scripts do when the Hub is silent or lacks the model. The Hub is a local stand-in."""

import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from huggingface_hub import constants
from scripts import run_here
from transformers import AutoModelForCausalLM

from examples import checkpoints
from tools.random_models import causal_lm

pytestmark = pytest.mark.timeout(60)


@pytest.fixture
def use_hub(monkeypatch, tmp_path):
    def use(host, port):
        template = f"http://{host}:{port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    return use


@pytest.fixture
def silent_hub(use_hub, monkeypatch):
    monkeypatch.setattr(checkpoints, "HUB_PATIENCE_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        use_hub(*listener.getsockname())
        yield


@pytest.fixture
def empty_hub(use_hub):
    class NotFound(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), NotFound) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        use_hub(*server.server_address)
        yield
        server.shutdown()


def test_a_silent_hub_is_given_up_on(silent_hub):
    start = time.monotonic()
    with pytest.raises(checkpoints.CheckpointError, match="no access to the Hub"):
        checkpoints.find_checkpoint("someone/model", "config.json")
    assert time.monotonic() - start < 3


def test_the_cache_stands_in_for_a_silent_hub(silent_hub, tmp_path):
    saved, repo, commit = causal_lm("tiny", "cpu", torch.float32), tmp_path / "models--a--b", "0" * 40
    saved.save_pretrained(repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)

    checkpoint = checkpoints.find_checkpoint("a/b", "config.json")
    assert "from the cache (no access to the Hub" in checkpoint.description
    assert torch.equal(checkpoint.load(AutoModelForCausalLM).lm_head.weight, saved.lm_head.weight)


@pytest.mark.parametrize("script", ["demo.py", "generate_text.py", "generate_video.py"])
def test_a_model_that_the_hub_lacks_is_named(k, script, empty_hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_here(script, "--model", "someone/typo").assert_blames(
        "--model", "someone/typo: the Hub answers HTTP 404"
    )
