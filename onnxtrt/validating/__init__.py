"""The helpers of validation: making inputs, judging results and locating faults. None imports torch."""
