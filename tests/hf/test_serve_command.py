"""`mixkern serve`, as docs/serving.md starts it, on a tiny model and a free local port."""

import contextlib
import http.client
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from typer.testing import CliRunner

import mixkern
from mixkern.cli import app
from mixkern.hf.batching import fit
from tests.hf import tiny
from tests.hf.batching.support import needs_engine
from tests.hf.test_generate_command import PROMPT, check_error, write

PAGE = Path(__file__).parents[2] / "docs/serving.md"
LOOPBACK = "127.0.0.1"


def request(port, path, body=None):
    with contextlib.closing(http.client.HTTPConnection(LOOPBACK, port, timeout=120)) as connection:
        method, headers = "POST" if body else "GET", {"Content-Type": "application/json"}
        connection.request(method, path, body and json.dumps(body), headers)
        return json.loads(connection.getresponse().read())


@contextlib.contextmanager
def started(folder, *options):
    """The server's process and its port. It writes to `folder`/log."""
    for package in "fastapi", "openai", "uvicorn":
        pytest.importorskip(package)
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "mixkern", "serve", str(folder), *options]
    command += ["--host", LOOPBACK, "--port", str(port), "--device", str(tiny.DEVICE)]
    path = [str(Path(mixkern.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(path)}
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        yield server, port
    finally:
        server.terminate()
        server.wait(60)


def wait_until_it_listens(server, folder):
    deadline = time.monotonic() + 300
    while "Uvicorn running" not in (log := (folder / "log").read_text()):
        assert server.poll() is None and time.monotonic() < deadline, log
        time.sleep(0.1)


@needs_engine
@pytest.mark.parametrize("batching", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_server_gives_the_eager_models_replies(batching, tmp_path):
    # Stock's server would drop gemma2's softcap, so these replies are a patched model's.
    reply = write(tmp_path, "gemma2", attn_logit_softcapping=0.3, tie_word_embeddings=False)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    command = shlex.split(re.search(r"^mixkern serve .*", PAGE.read_text("utf-8"), re.M)[0])
    small = ["--cb-num-blocks", "8", "--cb-max-batch-tokens", "32"]
    with started(tmp_path, *[*command[3:], *small] * batching) as (server, port):
        wait_until_it_listens(server, tmp_path)

        def ask(length):
            body = {"model": str(tmp_path), "messages": [{"role": "user", "content": PROMPT}]}
            return request(port, "/v1/chat/completions", body | {"max_tokens": length})

        with ThreadPoolExecutor() as threads:
            answers = list(threads.map(ask, lengths := [20, 3, 14]))
    for answer, length in zip(answers, lengths, strict=True):
        assert answer["choices"][0]["message"]["content"].strip() == reply(length), answer


@needs_engine
@pytest.mark.slow
def test_trusting_a_repository_runs_none_of_its_model_code(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    reply = write(tmp_path, "deepseek_v3", head_dim=64, num_key_value_heads=4)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (tmp_path / "own.py").write_text("from transformers import DeepseekV3Config as Config")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "absent.Model"}
    config = json.loads((file := tmp_path / "config.json").read_text())
    file.write_text(json.dumps(config | {"model_type": "kimi_k2", "auto_map": classes}))
    with started(tmp_path, "--trust-remote-code") as (server, port):
        wait_until_it_listens(server, tmp_path)
        body = {"model": str(tmp_path), "messages": [{"role": "user", "content": PROMPT}]}
        answer = request(port, "/v1/chat/completions", body | {"max_tokens": 4})
    assert answer["choices"][0]["message"]["content"].strip() == reply(4), answer


@needs_engine
@pytest.mark.slow
def test_a_model_that_the_engine_cannot_hold_stops_the_server_with_the_reason(tmp_path):
    write(tmp_path, "bamba")
    with started(tmp_path, "--continuous-batching") as (server, _):
        assert server.wait(300) == 2
    assert "a recurrent state" in (tmp_path / "log").read_text().splitlines()[-1]


@needs_engine
def test_the_arguments_are_transformers_own_but_for_the_attention():
    result = CliRunner().invoke(app, ["serve", "--help"], env={"COLUMNS": "200"})
    assert result.exit_code == 0 and "--continuous-batching" in result.output
    check_error(CliRunner().invoke(app, ["serve", "--attn-implementation=sdpa"]), "own attention")


def test_an_old_transformers_is_refused_with_the_version_to_install(monkeypatch):
    monkeypatch.setattr(fit.transformers, "__version__", "5.17.0")
    check_error(CliRunner().invoke(app, ["serve"]), "install 'transformers>=5.27'")
