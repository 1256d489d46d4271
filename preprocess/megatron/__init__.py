"""Stand-ins for Megatron's own tools, with their flags, file names and bytes."""
