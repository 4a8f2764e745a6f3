"""Well-known convolutional networks at full size, as PyTorch modules."""

import torch
from torch import nn


def unit(inputs, outputs, kernel=1, stride=1, groups=1, act=nn.ReLU):
    """Convolution, batch normalisation, activation."""
    padding = kernel // 2 if isinstance(kernel, int) else tuple(k // 2 for k in kernel)
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), *([act()] if act else []))


def classifier(features):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, 1000))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Gate(nn.Sequential):
    def forward(self, x):
        return x * super().forward(x.mean((2, 3), keepdim=True)).sigmoid()


class Branches(nn.ModuleList):
    def forward(self, x):
        return torch.cat([branch(x) for branch in self], 1)


def mobilenet_v1():
    layers, width = [unit(3, 32, 3, 2)], 32
    for outputs, stride in [
        (64, 1),
        (128, 2),
        (128, 1),
        (256, 2),
        (256, 1),
        (512, 2),
        *[(512, 1)] * 5,
        (1024, 2),
        (1024, 1),
    ]:
        layers += [unit(width, width, 3, stride, width), unit(width, outputs)]
        width = outputs
    return nn.Sequential(*layers, classifier(width))


def _inverted_residuals(stages, act, gated):
    """`stages` holds (expansion, outputs, repeats, stride, kernel)."""
    layers, width = [unit(3, 32, 3, 2, act=act)], 32
    for expansion, outputs, repeats, first_stride, kernel in stages:
        for stride in [first_stride] + [1] * (repeats - 1):
            inner = width * expansion
            block = [unit(width, inner, act=act)] if expansion > 1 else []
            block.append(unit(inner, inner, kernel, stride, inner, act))
            if gated:
                block.append(Gate(nn.Conv2d(inner, width // 4, 1), act(), nn.Conv2d(width // 4, inner, 1)))
            block.append(unit(inner, outputs, act=None))
            layers.append((Residual if stride == 1 and width == outputs else nn.Sequential)(*block))
            width = outputs
    return nn.Sequential(*layers, unit(width, 1280, act=act), classifier(1280))


def mobilenet_v2():
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    return _inverted_residuals([(*stage, 3) for stage in stages], nn.ReLU6, gated=False)


def efficientnet_b0():
    stages = [
        (1, 16, 1, 1),
        (6, 24, 2, 2),
        (6, 40, 2, 2),
        (6, 80, 3, 2),
        (6, 112, 3, 1),
        (6, 192, 4, 2),
        (6, 320, 1, 1),
    ]
    kernels = [3, 3, 5, 3, 5, 5, 3]
    return _inverted_residuals([(*stage, k) for stage, k in zip(stages, kernels, strict=True)], nn.SiLU, gated=True)


class ResNetBlock(nn.Module):
    """Its parameters have the names that published checkpoints use."""

    def __init__(self, inputs, inner, stride, bottleneck):
        super().__init__()
        self.width = inner * (4 if bottleneck else 1)
        wide = [(inputs, inner, 1, 1), (inner, inner, 3, stride), (inner, self.width, 1, 1)]
        self.units = [
            unit(*u, act=None) for u in (wide if bottleneck else [(inputs, inner, 3, stride), (inner, inner, 3, 1)])
        ]
        for i, (conv, norm) in enumerate(self.units, 1):
            self.add_module(f"conv{i}", conv)
            self.add_module(f"bn{i}", norm)
        self.downsample = nn.Identity() if inputs == self.width else unit(inputs, self.width, 1, stride, act=None)

    def forward(self, x):
        y = self.units[0](x)
        for layer in self.units[1:]:
            y = layer(y.relu())
        return (y + self.downsample(x)).relu()


def _resnet(depths, bottleneck):
    net, width = nn.Sequential(), 64
    net.conv1, net.bn1, net.relu = unit(3, 64, 7, 2)
    net.maxpool = nn.MaxPool2d(3, 2, 1)
    for stage, depth in enumerate(depths):
        blocks = []
        for i in range(depth):
            blocks.append(ResNetBlock(width, 64 << stage, 2 if stage and not i else 1, bottleneck))
            width = blocks[-1].width
        net.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
    net.pool, net.flatten, net.fc = classifier(width)
    return net


def resnet18():
    return _resnet([2, 2, 2, 2], bottleneck=False)


def resnet50():
    return _resnet([3, 4, 6, 3], bottleneck=True)


class ShuffleBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        half = outputs // 2
        depthwise = unit(half, half, 3, stride, half, None)
        self.right = nn.Sequential(unit(inputs if stride > 1 else half, half), depthwise, unit(half, half))
        self.left = nn.Sequential(unit(inputs, inputs, 3, 2, inputs, None), unit(inputs, half)) if stride > 1 else None

    def forward(self, x):
        left, right = (self.left(x), x) if self.left else x.chunk(2, 1)
        y = torch.cat([left, self.right(right)], 1)
        n, c, h, w = y.shape
        return y.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, c, h, w)


def shufflenet_v2():
    layers, width = [unit(3, 24, 3, 2), nn.MaxPool2d(3, 2, 1)], 24
    for outputs, repeats in [(116, 3), (232, 7), (464, 3)]:
        layers += [ShuffleBlock(width, outputs, 2), *(ShuffleBlock(outputs, outputs, 1) for _ in range(repeats))]
        width = outputs
    return nn.Sequential(*layers, unit(width, 1024), classifier(1024))


def inception_v1():
    stages = [
        [(64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)],
        [(192, 96, 208, 16, 48, 64), (160, 112, 224, 24, 64, 64), (128, 128, 256, 24, 64, 64),
         (112, 144, 288, 32, 64, 64), (256, 160, 320, 32, 128, 128)],
        [(256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)],
    ]  # fmt: skip
    layers, width = [unit(3, 64, 7, 2), nn.MaxPool2d(3, 2, ceil_mode=True), unit(64, 64), unit(64, 192, 3)], 192
    for stage in stages:
        layers.append(nn.MaxPool2d(3, 2, ceil_mode=True))
        for one, to_three, three, to_five, five, pooled in stage:
            branches = [
                unit(width, one),
                nn.Sequential(unit(width, to_three), unit(to_three, three, 3)),
                nn.Sequential(unit(width, to_five), unit(to_five, five, 5)),
                nn.Sequential(nn.MaxPool2d(3, 1, 1), unit(width, pooled)),
            ]
            layers.append(Branches(branches))
            width = one + three + five + pooled
    return nn.Sequential(*layers, classifier(width))


def unet():
    def level(inputs, width):
        down = [unit(inputs, width, 3), unit(width, width, 3)]
        if width == 256:
            return nn.Sequential(*down)
        deeper = nn.Sequential(nn.MaxPool2d(2), level(width, 2 * width), nn.ConvTranspose2d(2 * width, width, 2, 2))
        return nn.Sequential(*down, Branches([nn.Identity(), deeper]), unit(2 * width, width, 3), unit(width, width, 3))

    return nn.Sequential(level(3, 16), nn.Conv2d(16, 2, 1))


def _silu_unit(inputs, outputs, kernel=1, stride=1):
    return unit(inputs, outputs, kernel, stride, act=nn.SiLU)


class CrossStage(nn.Module):
    """Half of the channels go through a chain of bottlenecks, and every result along it is concatenated."""

    def __init__(self, inputs, outputs, repeats=1, chain=Residual):
        super().__init__()
        half = outputs // 2
        self.first, self.last = _silu_unit(inputs, outputs), _silu_unit((2 + repeats) * half, outputs)
        self.blocks = nn.ModuleList(chain(_silu_unit(half, half, 3), _silu_unit(half, half, 3)) for _ in range(repeats))

    def forward(self, x):
        parts = list(self.first(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Yolo(nn.Module):
    """A detector with the layers and the widths of YOLOv8n. Each column of its result is a box and 80 scores."""

    def __init__(self):
        super().__init__()
        widths, repeats = (16, 32, 64, 128, 256), (1, 2, 2, 1)
        self.stem = _silu_unit(3, 16, 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(_silu_unit(a, b, 3, 2), CrossStage(b, b, n))
            for a, b, n in zip(widths, widths[1:], repeats, strict=False)
        )
        self.narrow, self.widen = _silu_unit(256, 128), _silu_unit(512, 256)
        merged = (384, 128), (192, 64), (192, 128), (384, 256)
        self.merges = nn.ModuleList(CrossStage(a, b, chain=nn.Sequential) for a, b in merged)
        self.downs = nn.ModuleList(_silu_unit(n, n, 3, 2) for n in (64, 128))
        self.heads = nn.ModuleList(
            Branches(nn.Sequential(_silu_unit(n, m, 3), _silu_unit(m, m, 3), nn.Conv2d(m, m, 1)) for m in (64, 80))
            for n in widths[2:]
        )

    def forward(self, x):
        maps = [self.stem(x)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        pooled = [self.narrow(maps[4])]
        for _ in range(3):
            pooled.append(nn.functional.max_pool2d(pooled[-1], 5, 1, 2))
        coarse = self.widen(torch.cat(pooled, 1))
        middle = self.merges[0](torch.cat([nn.functional.interpolate(coarse, scale_factor=2), maps[3]], 1))
        fine = self.merges[1](torch.cat([nn.functional.interpolate(middle, scale_factor=2), maps[2]], 1))
        middle = self.merges[2](torch.cat([self.downs[0](fine), middle], 1))
        coarse = self.merges[3](torch.cat([self.downs[1](middle), coarse], 1))
        levels = zip(self.heads, (fine, middle, coarse), (8, 16, 32), strict=True)
        return torch.cat([self._decoded(head(y), stride) for head, y, stride in levels], 2)

    @staticmethod
    def _decoded(cells, stride):
        rows, columns = torch.meshgrid(*(torch.arange(int(n)) + 0.5 for n in cells.shape[2:]), indexing="ij")
        bins, scores = cells.flatten(2).split([64, 80], 1)
        shares = bins.unflatten(1, (4, 16)).transpose(1, 2).softmax(1)
        near, far = nn.functional.conv2d(shares, torch.arange(16.0).reshape(1, 16, 1, 1))[:, 0].chunk(2, 1)
        centres = torch.stack([columns, rows]).flatten(1) + (far - near) / 2
        return torch.cat([centres * stride, (near + far) * stride, scores.sigmoid()], 1)


def yolo():
    return Yolo()


def randomized(net, batch):
    """`net` with batch-norm statistics fitted to `batch`. Without them, random weights make activations vanish."""
    for module in net.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
            nn.init.uniform_(module.weight, 0.4, 1.0)
            nn.init.normal_(module.bias, 0.1, 0.2)
    with torch.no_grad():
        net.train()(batch)
    return net.eval()
