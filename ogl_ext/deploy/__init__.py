"""What is done with a trained model: its file, predictions, evaluation and the ONNX export."""

from ogl_ext.deploy.evaluation import evaluate_model
from ogl_ext.deploy.export import export_onnx
from ogl_ext.deploy.int8 import export_int8

__all__ = ["evaluate_model", "export_int8", "export_onnx"]
