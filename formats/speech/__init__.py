"""NeMo's data configs, speech manifests, and the batch plans built from them."""
