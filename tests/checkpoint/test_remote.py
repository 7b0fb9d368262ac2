"""Tests of checkpoints that are named by an address, with servers on the loopback interface."""

import hashlib
import http.server
import shutil
import ssl
import threading
from pathlib import Path

import huggingface_hub
import mmpretrain
import pytest
import torch

from mscvit_mm import Classifier, MSCViT, UserError
from mscvit_mm.checkpoint import remote
from tests.helpers import (
    TINY_FLAGS,
    MaliciousPickle,
    make_class_directories,
    read_weights,
    run_cli,
    run_cli_expecting_error,
    run_process,
)


class FileHandler(http.server.SimpleHTTPRequestHandler):
    """Serves the current directory with the headers of the Hugging Face hub."""

    def end_headers(self):
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(self.path.encode()).hexdigest())
        super().end_headers()

    def log_message(self, *arguments):
        self.server.paths.append(self.path)


@pytest.fixture
def server(trained_run, tmp_path, monkeypatch):
    """An HTTPS server with a trusted certificate, which also stands for the hub."""
    run_process(
        *("openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=test"),
        *("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "key.pem", "-out", "cert.pem"),
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("cert.pem", "key.pem")
    for name, value in (("SSL_CERT_FILE", "cert.pem"), ("TORCH_HOME", "torch")):
        monkeypatch.setenv(name, str(tmp_path / value))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("urllib.request._opener", None)  # It holds the trusted certificates.
    Path("lab/cells/resolve/main").mkdir(parents=True)
    shutil.copy(trained_run / "model.pth", "lab/cells/resolve/main")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), FileHandler) as server:
        server.socket, server.paths = context.wrap_socket(server.socket, server_side=True), []
        server.url = f"https://127.0.0.1:{server.server_port}"
        server.model_url = f"{server.url}/lab/cells/resolve/main/model.pth"
        constants = huggingface_hub.constants
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
    huggingface_hub.close_session()
    remote._download_file.cache_clear()


@pytest.mark.parametrize("scheme", ["https", "hf"])
def test_address_predicts_as_file(server, scheme, trained_run, color_dataset):
    address = server.model_url if scheme == "https" else "hf://lab/cells/model.pth"
    image = color_dataset / "red/0.png"
    expected = run_cli("predict", trained_run / "model.pth", image).stdout
    assert run_cli("predict", address, image).stdout == expected


def test_download_is_cached_by_address(server):
    Path("model.pth").write_bytes(b"another file of the same name")
    for _ in range(2):
        remote._download_file.cache_clear()
        assert Classifier(server.model_url).classes == ["blue", "green", "red"]
    assert len(server.paths) == 1
    with pytest.raises(UserError, match="damaged"):
        Classifier(f"{server.url}/model.pth")


def test_init_cfg_takes_address(server, trained_run):
    backbone = MSCViT("lean-t", init_cfg={"type": "Pretrained", "checkpoint": server.model_url})
    backbone.init_weights()
    expected = read_weights(trained_run / "model.pth")["backbone.stages.0.embed.0.weight"]
    assert torch.equal(backbone.stages[0].embed[0].weight, expected)


def test_evaluation_writes_outside_cache(server):
    data = make_class_directories(Path("new"), {"red": 2, "blue": 2}, seed=7)
    run_cli("test", server.model_url, "--data", data)
    assert Path("work_dirs/test/report.html").is_file()


def test_download_runs_no_code(server, tmp_path):
    torch.save({"state_dict": MaliciousPickle(tmp_path / "created")}, "evil.pth")
    assert "holds code" in run_cli_expecting_error("flops", f"{server.url}/evil.pth")
    assert not (tmp_path / "created").exists()


def test_missing_file_names_address(server):
    assert f"Cannot download {server.url}/no.pth" in run_cli_expecting_error(
        "export", f"{server.url}/no.pth"
    )


def test_weight_metadata_causes_no_download(server):
    state = torch.nn.Linear(1, 1).state_dict()
    state._metadata = {"": {"mscvit_checkpoint": server.model_url}}
    torch.save({"state_dict": state}, "weights.pth")
    with pytest.raises(UserError, match="num_classes"):
        mmpretrain.get_model("mscvit-t_folder", pretrained="weights.pth")
    assert not server.paths


def test_get_model_takes_address(server):
    assert (
        mmpretrain.get_model("mscvit-t_folder", pretrained=server.model_url).head.num_classes == 3
    )


def test_checkpoint_causes_no_download(server, trained_run, color_dataset):
    shutil.copytree(trained_run, "run")
    checkpoint = torch.load("run/epoch_12.pth", weights_only=True)
    checkpoint["recipe"]["finetune"] = server.model_url
    torch.save(checkpoint, "run/epoch_12.pth")
    flags = ("--work-dir", "run", *TINY_FLAGS, "--resume")
    assert "damaged" in run_cli_expecting_error("train", color_dataset, *flags)
    assert not server.paths
