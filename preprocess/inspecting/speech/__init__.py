"""Speech plans: their checks, and the cuts of a step."""
