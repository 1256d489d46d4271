"""The shuffles, windows and interleaving that dprep's orders and Megatron's share."""
