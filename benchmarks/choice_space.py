"""A user's space of inverted residuals: MobileNetV2 from torchvision's own blocks, with choices."""

from torch import nn
from torchvision.models.mobilenetv2 import InvertedResidual
from torchvision.ops import Conv2dNormActivation

from ogl_ext.spaces import Choice, Size, Task

# Output channels, blocks and first stride, as published.
STAGES = (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)


def factory(task: Task, size: Size) -> nn.Module:
    stem = Conv2dNormActivation(task.channels, 32, stride=2, activation_layer=nn.ReLU6)
    layers, inputs = [stem, InvertedResidual(32, 16, 1, 1)], 16
    for outputs, blocks, first_stride in STAGES:
        for stride in (first_stride, *[1] * (blocks - 1)):
            options = {f"e{e}": InvertedResidual(inputs, outputs, stride, e) for e in (3, 4, 6)}
            layers.append(Choice(f"block {len(layers)}", options))
            inputs = outputs
    features = Conv2dNormActivation(inputs, 1280, 1, activation_layer=nn.ReLU6)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, task.classes)
    return nn.Sequential(*layers, features, *head)
