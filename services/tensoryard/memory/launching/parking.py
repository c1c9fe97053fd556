"""Under `tensoryard run`: takes the leases that the program does not, and finds its safe points.

Each thread that calls a module or an optimizer holds a lease for life, and gives it up only after
an optimizer step or before an outermost forward call. CUDA memory is tagged by the preloaded hook.
CPU tensors are adopted from the modules and optimizers as they are first seen.
"""

import functools
import logging
import os
import re
import sys
import threading
import traceback
import warnings
import weakref
from types import FrameType
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from tensoryard import memory
from tensoryard.errors import AlreadyExists
from tensoryard.memory import torch_internals
from tensoryard.memory.launching.launch import RUN_TAG
from tensoryard.memory.pausing import guard
from tensoryard.memory.pausing.gate import StandingLease
from tensoryard.memory.tags import adoption
from tensoryard.memory.workload import WORKLOAD

_log = logging.getLogger(__name__)

# These import torch only to start the real workers.
_LAUNCHER = re.compile(
    r"(.*/)?(torchrun|accelerate|deepspeed)|(torch\.distributed|deepspeed\.launcher)\.(run|launch)"
)
_ATTACHED = "TENSORYARD_RUN_ATTACHED"  # set for the children of a process that is a workload


class _Standing:
    """Lives in a thread's local data, so that the lease ends with the thread."""

    def __init__(self) -> None:
        lease = StandingLease(WORKLOAD.gate, None, None, None)
        lease.__enter__()
        weakref.finalize(self, WORKLOAD.gate.release, lease).atexit = False


class _Parking:
    """The hooks that torch calls before each forward pass and after each optimizer step."""

    def __init__(self, name: str) -> None:
        self._name, self._pid = name, os.getpid()
        self._threads = threading.local()
        self._adopted: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._adopting = threading.RLock()
        self._attached = False
        self._in_group = False
        self._trains = False

    def attach(self, is_child: bool) -> None:
        self._attached = True
        os.environ[_ATTACHED] = "1"
        self._stand()
        distributed = torch.distributed
        self._in_group = int(os.environ.get("WORLD_SIZE") or 1) > 1
        try:
            if not is_child:
                memory.attach(self._name)
            elif distributed.is_available() and distributed.is_initialized():
                self._in_group = True
                rank, size = distributed.get_rank(), distributed.get_world_size()
                memory.attach(f"{self._name}-ranks", rank=rank, world_size=size)
            else:
                self._in_group = False
                memory.attach(f"{self._name}-{self._pid}", world_size=1)
        except AlreadyExists as error:
            sys.exit(f"tensoryard run: {error} Give --name.")

    def before_forward(self, module: torch.nn.Module, _: object) -> None:
        if torch.compiler.is_compiling() or not _is_outermost(sys._getframe(1)):
            return
        # Ranks agree on their optimizer steps, but one may run extra forward calls, to evaluate.
        if self._arrive(module, 0) and not (self._in_group and self._trains):
            WORKLOAD.gate.safe_point(None, not self._trains)

    def after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling() and self._arrive(optimizer, len(optimizer.state)):
            self._trains = True
            WORKLOAD.gate.safe_point(None)

    def _arrive(self, owner: torch.nn.Module | torch.optim.Optimizer, size: int) -> bool:
        """Returns whether this is a place to park."""
        if os.getpid() != self._pid or torch_internals.in_backward() or _is_capturing():
            return False
        if not self._attached:
            self.attach(is_child=True)
        self._stand()
        with self._adopting:  # A second thread must not run the module while its tensors move.
            if self._adopted.get(owner) != size and not _is_another_thread_saving():
                self._adopted[owner] = size
                try:
                    adoption.adopt_cpu_quietly(owner, WORKLOAD.define(RUN_TAG, None, None))
                except Exception as error:  # Nothing here is worth the program's life.
                    _log.warning("Some CPU tensors cannot be paused: %s", error)
        return True

    def _stand(self) -> None:
        if not hasattr(self._threads, "standing"):
            self._threads.standing = _Standing()


def install() -> None:
    program = next((word for word in sys.orig_argv[1:] if not word.startswith("-")), "")
    if _LAUNCHER.fullmatch(program):
        return
    parking = _Parking(os.environ["TENSORYARD_RUN_NAME"])
    # A helper process, such as a data loader, attaches only if it turns out to run a model.
    if _ATTACHED not in os.environ:
        parking.attach(is_child=False)
    # Torch says that global hooks fire twice around a compiled module, which ours can bear.
    warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
    _note_exports()
    register_module_forward_pre_hook(parking.before_forward)
    register_optimizer_step_post_hook(parking.after_step)


def _note_exports() -> None:
    """Nothing else tells that a library such as NumPy or JAX holds a tensor's address."""
    export = torch.Tensor.__dlpack__

    @functools.wraps(export)
    def noting(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        capsule = export(tensor, *args, **kwargs)
        adoption.EXPORTED.add(tensor.untyped_storage())
        return capsule

    torch.Tensor.__dlpack__ = noting  # type: ignore[method-assign, assignment]


def _is_another_thread_saving() -> bool:
    """A save holds the addresses of what it writes."""
    stacks = [top for ident, top in sys._current_frames().items() if ident != threading.get_ident()]
    return any(guard.is_saving(frame) for top in stacks for frame, _ in traceback.walk_stack(top))


def _is_outermost(frame: FrameType | None) -> bool:
    calls = 0
    while frame is not None and calls < 2:
        calls += torch_internals.is_module_call(frame.f_code)
        frame = frame.f_back
    return calls < 2


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
