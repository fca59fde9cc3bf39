"""A space of the user's own, which is the quickest to search, and small helpers."""

from torch import nn

from ogl_ext.spaces import Choice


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
