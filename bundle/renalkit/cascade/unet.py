"""The 3D U-Net used by both cascade stages."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

from renalkit.utils.errors import require, require_between

# Limits that reject a mistyped setting before it exhausts memory.
MAX_LEVELS = 7
MAX_FILTERS = 1024
MAX_CONVOLUTIONS = 8
MAX_DROPOUT = 0.9


class UNet(nn.Module):
    """A 3D U-Net that maps (batch, channels, x, y, z) to logits. The defaults give the paper's network.

    Args:
        in_channels: The number of input channels.
        classes: The number of output classes, including the background.
        filters: The number of channels at each level, finest first.
        convolutions: The number of 3x3x3 convolutions at each level of the encoder and of the decoder. The default is
            2.
        strided: Whether to use strided 2x2x2 convolutions and additive skip connections, instead of max pooling and
            concatenation.
        normalise_all: Whether to apply batch normalisation after every convolution, not only before the last layer.
        dropout: The dropout probability after each downsampling.
        patch: The side length, in voxels, of a learned patch embedding before the first level. 0 disables it.
    """

    def __init__(
        self,
        in_channels: int,
        classes: int,
        filters: Sequence[int] = (8, 16, 32, 64, 128),
        convolutions: Sequence[int] | None = None,
        strided: bool = False,
        normalise_all: bool = False,
        dropout: float = 0.0,
        patch: int = 0,
    ) -> None:
        super().__init__()
        filters, convolutions = list(filters), list(convolutions or [2] * len(filters))
        is_valid = 2 <= len(filters) == len(convolutions) <= MAX_LEVELS
        require(is_valid, "filters", filters, f"2 to {MAX_LEVELS} levels, the same number as convolutions")
        for width, count in zip(filters, convolutions, strict=True):
            require_between("each of filters", width, 1, MAX_FILTERS, is_integer=True)
            require_between("each of convolutions", count, 1, MAX_CONVOLUTIONS, is_integer=True)
        require_between("dropout", dropout, 0, MAX_DROPOUT)
        self.size_multiple = max(patch, 1) * 2 ** (len(filters) - 1)
        self.add_skips = strided

        def build_layer(input_width: int, output_width: int, size: int, stride: int = 1) -> list[nn.Module]:
            convolution = nn.Conv3d(input_width, output_width, size, stride, int(size == 3), bias=not normalise_all)
            return [convolution, *([nn.BatchNorm3d(output_width)] if normalise_all else []), nn.ReLU(inplace=True)]

        def build_block(input_width: int, level: int) -> list[nn.Module]:
            widths = [input_width] + [filters[level]] * (convolutions[level] - 1)
            return [module for width in widths for module in build_layer(width, filters[level], 3)]

        stem = build_layer(in_channels, filters[0], patch, patch) if patch else []
        self.down = nn.ModuleList([nn.Sequential(*stem, *build_block(filters[0] if patch else in_channels, 0))])
        for level, (finer, width) in enumerate(pairwise(filters), 1):
            layers: list[nn.Module] = build_layer(finer, width, 2, 2) if strided else [nn.MaxPool3d(2)]
            layers += [nn.Dropout(dropout)] if dropout else []
            self.down.append(nn.Sequential(*layers, *build_block(width if strided else finer, level)))
        levels, skip_factor = range(len(filters) - 2, -1, -1), 1 if strided else 2
        self.enlarge = nn.ModuleList(nn.ConvTranspose3d(filters[level + 1], filters[level], 2, 2) for level in levels)
        self.up = nn.ModuleList(nn.Sequential(*build_block(filters[level] * skip_factor, level)) for level in levels)
        width = filters[0]
        output_layer = nn.ConvTranspose3d(width, classes, patch, patch) if patch > 1 else nn.Conv3d(width, classes, 1)
        self.head = nn.Sequential(*([] if normalise_all else [nn.BatchNorm3d(filters[0])]), output_layer)
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def forward(self, volume: torch.Tensor) -> torch.Tensor:
        # ONNX has no memory formats, and is exported by tracing.
        features = volume if torch.jit.is_tracing() else volume.contiguous(memory_format=torch.channels_last_3d)
        skips: list[torch.Tensor] = []
        for level in self.down:
            features = level(features)
            skips.append(features)
        skips.pop()
        for upsample, level in zip(self.enlarge, self.up):  # noqa: B905 (TorchScript's zip takes no keywords)
            features, skip = upsample(features), skips.pop()
            features = level(features + skip if self.add_skips else torch.cat([features, skip], 1))
        return self.head(features).contiguous()
