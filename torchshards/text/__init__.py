"""From text to tokens: reading inputs, preparing corpora and streaming."""
