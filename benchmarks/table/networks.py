"""The networks that no library at hand provides, in their usual forms."""

import itertools

import torch
from torch import Tensor, nn


class Recommender(nn.Module):
    """Neural collaborative filtering. Each row holds a user's number and an item's."""

    def __init__(self, entries: int, width: int) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(entries, width), nn.Embedding(entries, width)
        self.head = nn.Sequential(nn.Linear(2 * width, 128), nn.ReLU(), nn.Linear(128, 10))

    def forward(self, pairs: Tensor) -> Tensor:
        return self.head(torch.cat([self.users(pairs[:, 0]), self.items(pairs[:, 1])], 1))


class Recurrent(nn.Module):
    """Classifies a text by the mean of a recurrent layer's outputs."""

    def __init__(self, kind: type, words: int, width: int, layers: int, directions: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, 128)
        self.recurrent = kind(128, width, layers, batch_first=True, bidirectional=directions == 2)
        self.head = nn.Linear(directions * width, 10)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.recurrent(self.embedding(tokens))[0].mean(1))


def _two_convolutions(inputs: int, outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for width in (inputs, outputs):
        convolution = nn.Conv2d(width, outputs, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        pairs = list(itertools.pairwise(widths))
        self.stem = _two_convolutions(3, widths[0])
        self.down = nn.ModuleList(_two_convolutions(*pair) for pair in pairs)
        self.up = nn.ModuleList(nn.ConvTranspose2d(wide, thin, 2, 2) for thin, wide in pairs[::-1])
        self.merge = nn.ModuleList(_two_convolutions(2 * thin, thin) for thin, _ in pairs[::-1])
        self.head = nn.Conv2d(widths[0], 3, 1)

    def forward(self, images: Tensor) -> Tensor:
        x, skipped = self.stem(images), []
        for block in self.down:
            skipped.append(x)
            x = block(nn.functional.max_pool2d(x, 2))
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skipped.pop(), up(x)], 1))
        return self.head(x)


def generator(widths: list[int]) -> nn.Module:
    """DCGAN's generator. It makes 4 x 4 pixels, and doubles the side for each width."""
    layers: list[nn.Module] = [nn.ConvTranspose2d(100, widths[0], 4, bias=False)]
    for inputs, outputs in itertools.pairwise([*widths, 3]):
        layers += [nn.BatchNorm2d(inputs), nn.ReLU(inplace=True)]
        layers.append(nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=False))
    return nn.Sequential(*layers, nn.Tanh())


def signal_classifier(widths: list[int]) -> nn.Module:
    """A convolutional network for 12 channels of a time series, such as an ECG."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise([12, *widths]):
        for width, kernel in ((inputs, 7), (outputs, 3)):
            convolution = nn.Conv1d(width, outputs, kernel, padding=kernel // 2)
            layers += [convolution, nn.BatchNorm1d(outputs), nn.ReLU()]
        layers.append(nn.MaxPool1d(2))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(widths[-1], 10))


def tabular(widths: list[int]) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU(), nn.Dropout(0.2)]
    return nn.Sequential(*layers, nn.Linear(widths[-1], 10))
