"""Training-time code. It opens what `dprep` built, and never builds anything."""
