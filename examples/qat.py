"""Quantization-aware training wins back what quantizing a trained network loses.

python examples/qat.py FOLDER

The network names the pitch of a tone, whose loudness varies over 60 dB. Ranges that suit the loud tones round the
quiet ones to silence. Training finds that the loud ones may as well be clipped.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

import mnnconv

PITCHES, LENGTH = 6, 32


def tones(count):
    labels = torch.randint(PITCHES, (count,))
    angles = (labels[:, None, None] + 1) * 0.4 * torch.arange(LENGTH) + torch.rand(count, 1, 1) * 2 * torch.pi
    loudness = 10 ** (3 * torch.rand(count, 1, 1) - 1)
    return loudness * (angles.sin() + 0.2 * torch.randn(count, 1, LENGTH)), labels


def train(model, steps, rate):
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for _ in range(steps):
        sounds, labels = tones(64)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(sounds), labels).backward()
        optimizer.step()


def export(model):
    return torch.export.export(model, (tones(2)[0],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))


def main(folder):
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    model = nn.Sequential(
        nn.Conv1d(1, 16, 9, 2), nn.ReLU(), nn.Conv1d(16, 16, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(80, PITCHES)
    )
    train(model, 300, 0.005)
    program = export(model.eval())
    np.save(folder / "samples.npy", tones(100)[0].numpy())
    mnnconv.convert(program, folder / "float.mnn")
    mnnconv.quantize_model(folder / "float.mnn", folder / "quantized.mnn", data=folder / "samples.npy")

    prepared = mnnconv.prepare_qat(program, data=folder / "samples.npy")
    train(prepared, 300, 0.02)
    mnnconv.convert(export(convert_pt2e(prepared)), folder / "trained.mnn")

    sounds, labels = tones(2000)
    for name in "float", "quantized", "trained":
        (scores,) = mnnconv.Session(folder / f"{name}.mnn").run({"input": sounds.numpy()}).values()
        print(f"{name}.mnn is right on {np.mean(scores.argmax(1) == labels.numpy()):.1%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
