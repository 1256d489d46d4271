"""The blend job."""
