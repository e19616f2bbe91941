"""From rows to batches on a device: the Loader, the Mix and the feeds."""
