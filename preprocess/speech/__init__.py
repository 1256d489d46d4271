"""`dprep speech build`: index the manifests, blend them, and plan every batch."""
