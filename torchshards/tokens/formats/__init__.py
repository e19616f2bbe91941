"""The token file formats that `ts.open` reads.

Each format is one module with a `describe` function, which returns a `base.Description` of where
the tokens lie. `finder` tries the formats in turn, so a new one is added to its list.
"""
