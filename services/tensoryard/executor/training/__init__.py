"""Training with all state on the devices.

`servicer` translates the RPCs. `trainers` knows who owns which `trainer`, and saves one that has
been abandoned. A trainer has a tensor store, to which it applies `steps`: a program that gives
gradients, joined with clipping and one of the `optimizers`. `names` names its tensors.
"""
