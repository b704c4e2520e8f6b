"""What the commands offer besides converting: comparing and timing."""
