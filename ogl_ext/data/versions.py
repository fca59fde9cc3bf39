"""The ways of reading data. A stored run or model keeps the one that it was made with.

Whatever changes which images are read, or their pixels, classes, splits or working size, needs a
new version. docs/data.md lists what each one does.
"""

FIRST, NEWEST = 1, 2  # the first is release 0.1's
DEFAULT_LONGEST_SIDE = {1: 128, 2: 128}
