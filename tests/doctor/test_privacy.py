"""What `--json` and `--markdown` publish, and what they leave out."""

import io
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snugattn._doctor import pasted, privacy, rules
from snugattn._doctor import report as reports
from snugattn._doctor.snapshot import Card, Snapshot

from support.doctor import LINES, NO_IMAGE, TEXTS, diagnosed, faults, run, traceback

FORMS = pytest.mark.parametrize("form", ["--json", "--markdown"])
STORED = json.loads((TEXTS / "snapshot_version_1.json").read_text())
PRIVATE = [
    traceback("OSError: 403 for https://hidden:hidden@example.invalid/?key=hidden", "/gpfs/hidden/hidden.py"),
    traceback("hidden.errors.HiddenError: hidden", "/a/run.py").replace("forward", "hidden"),
    traceback(f"{NO_IMAGE} for hidden, token hidden", "/data/vllm/hidden/run.py", "/home/torch/hidden.py"),
    "No operator found for `memory_efficient_attention_forward` with inputs:\nhidden@host:~$ login --password hidden",
    'OSError: [WinError 126] Error loading "D:\\OneDrive - Hidden Name\\Lib\\site-packages\\torch\\lib\\shm.dll" or',
    "ImportError: /scratch/hidden/e/lib/site-packages/mmcv/_ext.so: undefined symbol: _ZN3c10",
    "ImportError: /scratch/hidden/build/hidden_ops.so: undefined symbol: _ZN3c10",
    "Could not load library libcudnn_cnn.so.9. Error: /net/hidden/lib64/libcudnn_cnn.so.9: undefined symbol: x",
    "GPU 0: NVIDIA GeForce RTX 3090 of Hidden Name\nGPU 1: hidden\ntorch==2.8.0+cu128.hidden\nxformers==0.0.32+hidden",
    "NVIDIA-SMI has failed on hidden.example.invalid",
    traceback(NO_IMAGE, "/a/site-packages-old/hidden/run.py"),
    "error: hidden",
]


@FORMS
@pytest.mark.parametrize("text", PRIVATE, ids=range(len(PRIVATE)))
def test_only_what_is_recognised_of_a_text_is_published(text, form):
    assert "hidden" not in run("--from", "-", form, text=text).stdout.lower()


@pytest.mark.parametrize("name", ["NVIDIA Thor", "AMD Instinct MI355X", "AMD Radeon(TM) 8060S Graphics"])
def test_a_cards_name_is_published_whole(name):
    assert privacy.anonymous(Snapshot("text", cards=[Card(name, None)])).cards[0].name == name


def test_a_path_is_published_from_its_package_on():
    (failure,) = diagnosed(PRIVATE[5])["failures"]
    assert failure["message"] == "ImportError: mmcv/_ext.so: undefined symbol: _ZN3c10"


def test_the_terminal_shows_an_unknown_message_only_where_it_is_the_finding():
    assert "key=hidden" in run("--from", "-", text=PRIVATE[0]).stdout
    assert "key=hidden" not in run("--from", "-", text=PRIVATE[0] + traceback(NO_IMAGE, "mmcv/a.py")).stdout


@FORMS
def test_no_folder_of_a_machine_is_published(environment, tmp_path, monkeypatch, form):
    monkeypatch.setenv("TRITON_CACHE_DIR", "/scratch/hidden/triton_hidden")
    environment.install_torch(source=r"raise OSError('C:\\Users\\Hidden Name\\a.dll or /data/hidden/b')")
    output = run("--python", environment.folder, form).stdout
    assert "FOLDER1/venv/bin/python" in output
    assert not re.search(f"hidden|a web ui|{tmp_path.name}", output, re.IGNORECASE)


@FORMS
def test_an_old_snapshot_opens_whole_and_is_published_without_what_it_leaked(form):
    text = json.dumps(STORED | {"failures": [{"message": "HTTPError: hidden"}]}).replace(
        "/opt/webui", "/scratch/hidden"
    )
    assert "/scratch/hidden/venv/bin/python" in run("--from", "-", text=text).stdout
    assert "hidden" not in run("--from", "-", form, text=text).stdout
    assert set(faults(STORED)) <= set(faults(diagnosed(text)))


@settings(max_examples=150)
@given(st.lists(st.tuples(st.sampled_from(LINES), st.sampled_from(["{}", "{} Hidden7!", "Hidden7! {}"])), max_size=30))
def test_words_beside_any_line_are_not_published(lines):
    text = "\n".join(["Hidden7!", *(form.format(line) for line, form in lines)])
    snapshot = privacy.anonymous(pasted.read(io.BytesIO(text.encode())))
    assert "hidden" not in json.dumps(reports.data(snapshot, rules.diagnose(snapshot))).lower()
