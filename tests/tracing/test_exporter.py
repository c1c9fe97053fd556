import gc
import weakref

import torch
from torch import nn

from tensoryard.tracing.export import CachedProgram, Exporter, ExportOptions
from tensoryard.tracing.signature import Signature
from tensoryard.tracing.tasks import PLAIN

OPTIONS = ExportOptions({"aten.linear.default"})
CALL = Signature.of((torch.ones(2),), {})[0]


def add(exporter, key):
    return exporter.add(key, CALL, PLAIN, OPTIONS, CachedProgram)


def test_the_least_recently_used_program_goes_and_listing_is_no_use():
    model = nn.Linear(2, 2)
    exporter = Exporter(model, 2)
    first, second = add(exporter, "first"), add(exporter, "second")
    assert exporter.find("first") is first
    assert exporter.entries() == [("first", first), ("second", second)]
    third = add(exporter, "third")
    assert [exporter.find(key) for key in ("first", "second", "third")] == [first, None, third]

    exporter.discard(lambda exported: exported is third.exported)
    assert [exporter.find(key) for key in ("third", "first")] == [None, first]
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_with_resident_tensors_another_change_selects_another_program():
    model = nn.Linear(2, 2)
    exporter = Exporter(model, 2)
    exporter.resident = ["model.weight", "model.bias"]
    exporter.accept()
    training = add(exporter, "step")
    model.eval()
    assert (exporter.changes(), exporter.find("step")) == ([], None)
    model.train()
    assert (exporter.changes(), exporter.find("step")) == ([], training)
    model.weight.detach().add_(1)
    assert exporter.changes() == ["model.weight"]
