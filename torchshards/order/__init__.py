"""Which rows each step has. All of it is arithmetic on numbers, and needs no torch.

A run draws rows in one endless sequence, and a *position* is a place in that sequence.

    step --Timeline--> positions --Plan--> a source and its n-th draw --Shuffle--> a row

`Run` holds those three and the skipped steps. `Passes` says which step comes next, and `state`
saves and restores both.
"""
