"""Runs segments in TensorRT, ONNX Runtime and PyTorch, as one torch.nn.Module that can be saved and loaded."""
