"""A YOLO-style detector for images of any size that divides by 16, with its decoding and filtering in the file.

python examples/detector.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import mnnconv

CLASSES, MOST, THRESHOLD = 3, 20, 0.5


def unit(inputs, outputs, stride):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(4, outputs), nn.SiLU(inplace=True))


def decode(cells, stride):
    """Rows of (x, y, width, height, *scores), in pixels."""
    rows, columns = torch.meshgrid(torch.arange(cells.shape[2]), torch.arange(cells.shape[3]), indexing="ij")
    y = cells[0].permute(1, 2, 0).sigmoid()
    y[..., :2] = (y[..., :2] + torch.stack([columns, rows], -1)) * stride
    y[..., 2:4] *= 8 * stride
    return y.flatten(0, 1)


class Detector(nn.Module):
    """Like YOLOv10, it keeps its best boxes without suppression. `torchvision.ops.nms` would convert too."""

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Sequential(unit(3, 8, 4), unit(8, 16, 2)), unit(16, 16, 2)
        self.neck, self.head = unit(32, 16, 1), nn.Conv2d(16, 4 + CLASSES, 1)

    def forward(self, image):
        fine = self.fine(image)
        coarse = self.coarse(fine)
        fine = self.neck(torch.cat([fine, nn.functional.interpolate(coarse, scale_factor=2)], 1))
        found = torch.cat([decode(self.head(fine), 8), decode(self.head(coarse), 16)])
        scores, classes = found[:, 4:].max(1)
        best = scores.topk(MOST).indices
        kept = best[scores[best] > THRESHOLD]
        return {"boxes": found[kept, :4], "scores": scores[kept], "classes": classes[kept]}


def main(folder):
    torch.manual_seed(0)
    model = Detector().eval()
    sides = {axis: 16 * torch.export.Dim(name, min=4, max=80) for axis, name in ((2, "rows"), (3, "columns"))}
    program = torch.export.export(model, (torch.rand(1, 3, 96, 128),), dynamic_shapes={"image": sides})
    folder.mkdir(parents=True, exist_ok=True)
    mnnconv.convert(program, folder / "detector.mnn")

    session = mnnconv.Session(folder / "detector.mnn")
    for height, width in (64, 64), (160, 96):
        image = torch.rand(1, 3, height, width)
        ours, theirs = session.run({"image": image.numpy()}), model(image)
        error = max(np.abs(ours[name] - y.detach().numpy()).max() for name, y in theirs.items())
        print(f"{len(ours['boxes'])} boxes at {height}x{width}; the largest difference from PyTorch is {error:.1e}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
