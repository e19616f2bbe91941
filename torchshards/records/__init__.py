"""Record caches: dicts of tensors under int64 keys."""
