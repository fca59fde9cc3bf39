"""Reading labelled images, splitting them, and serving them in batches."""

from ogl_ext.data.augmentation import Augmentation
from ogl_ext.data.batches import TrainingBatches, evaluation_batches
from ogl_ext.data.loading import Data, load_data
from ogl_ext.data.preprocessing import Preprocessing
from ogl_ext.data.split import Split
from ogl_ext.data.unlabelled import read_inputs

__all__ = [
    "Augmentation",
    "Data",
    "Preprocessing",
    "Split",
    "TrainingBatches",
    "evaluation_batches",
    "load_data",
    "read_inputs",
]
