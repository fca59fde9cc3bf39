"""What is done with a trained model: its file, predictions and the ONNX export."""
