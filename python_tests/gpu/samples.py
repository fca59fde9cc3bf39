"""A space of the user's own, which is the quickest to search, and small helpers."""

from torch import nn

from ogl_ext.cli import main
from ogl_ext.engine.start import prepare
from ogl_ext.spaces import Choice
from ogl_ext.workflows.search import COMMAND

FAST = {"bf16": True, "channels_last": True}
REGULARISED = {"cutout": 0.25, "drop_path": 0.2, "auxiliary": 0.4, "zoom": 0.3, "turn": 15}


def factory(task, size):
    width = size.channels

    def block(label):
        options = {
            "conv": nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)),
            "depthwise": nn.Conv2d(width, width, 3, padding=1, groups=width),
            "pointwise": nn.Conv2d(width, width, 1),
        }
        return Choice(label, options)

    stem = nn.Conv2d(task.channels, width, 3), nn.ReLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(width, task.classes)
    return nn.Sequential(*stem, block("early"), block("late"), *head)


def devices_of(trainers):
    return {weight.device.type for each in trainers for weight in each.model.parameters()}


def setup_of(**flags):
    return prepare(COMMAND.invocation(**flags))


def ogl(*arguments, status=0):
    assert main(list(map(str, arguments))) == status
