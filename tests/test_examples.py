import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from mnnconv import cli

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def printed(tmp_path, monkeypatch, capsys):
    """What an example prints. It and its commands run in this process, which has imported the frameworks already."""
    run = subprocess.run

    def in_process(command, **options):
        if command[:3] != [sys.executable, "-m", "mnnconv"]:
            return run(command, **options)
        done = subprocess.CompletedProcess(command, cli.main([str(word) for word in command[3:]]))
        if options["check"]:
            done.check_returncode()
        return done

    def example(name):
        runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](tmp_path / "out")
        return capsys.readouterr().out

    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(subprocess, "run", in_process)
    return example


@pytest.mark.parametrize("name", ["from_onnx", "from_pytorch", "from_tensorflow", "from_caffe"])
def test_a_conversion_agrees_with_its_framework(printed, name):
    assert max(map(float, re.findall(r"difference from \w+ is (\S+)", printed(name)))) < 1e-4


def test_the_detector_finds_pytorchs_boxes_at_two_sizes(printed):
    found = re.findall(r"(\d+) boxes .* is (\S+)", printed("detector"))
    assert [int(count) > 0 and float(error) < 1e-3 for count, error in found] == [True, True]


def test_speech_to_text_with_a_cache_gives_the_tokens_of_whisper_without_one(tmp_path):
    """On a small Whisper with random weights."""
    import torch

    from benchmarks.pytorch_zoo import ZOO

    example, whisper = runpy.run_path(str(EXAMPLES / "speech_to_text.py")), ZOO["whisper"].model()
    whisper.config.use_cache, features = True, torch.randn(1, 80, 100)
    example["convert"](whisper, features, tmp_path)
    tokens = example["generate"](tmp_path, features.numpy(), [1, 7], end=-1, most=8)
    logits = whisper(features, decoder_input_ids=torch.tensor([tokens[:-1]])).logits
    assert logits[0, 1:].argmax(-1).tolist() == tokens[2:]
    assert len(set(tokens[2:])) > 2


def test_the_changed_tflite_layer_is_found(printed):
    text = printed("from_tflite")
    assert re.findall(r"Exit code (\d+)", text) == ["0", "1"]
    assert re.search(r"First divergence: '[^']*second", text)


def test_int8_keeps_the_accuracy(printed):
    before, after = map(float, re.findall(r"is right on (\S+)%", printed("int8")))
    assert before > 85
    assert after > before - 3


def test_training_wins_back_what_quantization_lost(printed):
    exact, quantized, trained = map(float, re.findall(r"is right on (\S+)%", printed("qat")))
    assert quantized < exact - 10
    assert trained > exact - 2


def test_the_compiled_app_agrees_with_a_session(printed):
    assert "agrees with Session on 20 of 20 images" in printed("compiled")


def test_ci_builds_once(printed, tmp_path):
    assert re.search(r"shapes +built.*shapes +unchanged", printed("ci"), re.DOTALL)
    assert (tmp_path / "out" / "report.xml").exists()


def test_the_index_lists_every_example():
    index = (EXAMPLES / "README.md").read_text()
    assert sorted(re.findall(r"\]\((\w+\.py)\)", index)) == sorted(path.name for path in EXAMPLES.glob("*.py"))
