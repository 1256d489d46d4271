"""From a training step to its source lines, and back."""
