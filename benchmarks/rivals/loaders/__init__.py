"""One module for each loader, imported only inside that loader's own environment.

SETTINGS                              the keyword arguments to try
start(data, state, **setting) -> Run  `state` is None, or a saved position
convert(tokens, folder)               only where the loader has a format of its own

Those in cold_peers.py also have:

COLD_SETTINGS                         for each place, the keyword arguments to try
cold_epoch(source, **setting)         the batches of one epoch
"""
