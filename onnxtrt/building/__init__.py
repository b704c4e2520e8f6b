"""The worker process in which TensorRT builds."""
