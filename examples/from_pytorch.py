"""Export a PyTorch classifier with an open batch, convert it, and take features from one of its modules.

python examples/from_pytorch.py FOLDER
"""

import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from torch import nn

import mnnconv


def main(folder):
    torch.manual_seed(0)
    backbone = nn.Sequential(
        nn.Conv2d(3, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    )
    model = nn.Sequential(OrderedDict(backbone=backbone, head=nn.Linear(16, 10))).eval()

    # The example's batch is 2, because export takes a size of 1 to be fixed.
    program = torch.export.export(model, (torch.rand(2, 3, 32, 32),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    folder.mkdir(parents=True, exist_ok=True)
    torch.export.save(program, folder / "classifier.pt2")  # for `mnnconv convert` and `mnnconv verify`
    mnnconv.convert(program, folder / "classifier.mnn")

    session, image = mnnconv.Session(folder / "classifier.mnn"), torch.rand(1, 3, 32, 32)
    error = np.abs(session.run({"input": image.numpy()})["output"] - model(image).detach().numpy()).max()
    print(f"The largest difference from PyTorch is {error:.1e}")

    mnnconv.convert(folder / "classifier.pt2", folder / "features.mnn", output_name="backbone")
    print(
        "The backbone gives", mnnconv.Session(folder / "features.mnn").run({"input": image.numpy()})["backbone"].shape
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
