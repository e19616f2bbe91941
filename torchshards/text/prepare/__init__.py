"""Tokenises documents into a corpus on disk.

`functions` checks the arguments and locks the output folder, and `build` does the rest. It has
`plan` divide the inputs into tasks, and one of the `engines` run them. Each task writes its own
shards. The new corpus becomes visible when `folder` commits its manifest.
"""
