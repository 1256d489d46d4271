"""The shuffling, interleaving and array writing that dprep's orders and Megatron's share."""
