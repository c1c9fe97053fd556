"""Finds every live object of a class, as a pause must to reach tensors that it was never given."""

import gc
import itertools
from typing import Any


def of(*classes: type) -> list[Any]:
    kinds, unseen = set(), list(classes)
    while unseen:
        kinds.add(kind := unseen.pop())
        unseen += type.__subclasses__(kind)
    objects = gc.get_objects()
    # Servers hide what they have loaded with gc.freeze(). Python 3.12 hides a few objects itself.
    if gc.get_freeze_count() > 10_000:
        del objects
        gc.collect()  # Or the garbage of the moment would be kept for good.
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    return list(itertools.compress(objects, map(kinds.__contains__, map(type, objects))))
