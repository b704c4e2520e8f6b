"""Models that come as files, TorchScript or exported programs."""
