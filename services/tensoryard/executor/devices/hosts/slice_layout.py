"""A layout over all hosts: each thing that host 0 does on its devices, it has the others do."""

import secrets
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from tensoryard.api.executor.v1.slice_pb2 import SliceFrame
from tensoryard.errors import first_line
from tensoryard.executor.devices import arrays
from tensoryard.executor.devices.hosts import link
from tensoryard.executor.devices.hosts.leader import Followers
from tensoryard.executor.devices.layout import AXES, MESH_LOCK, Compiled, Host, Layout


class SliceLayout(Layout):
    """The devices of all hosts, which `Hardware` gives to a mesh that needs them."""

    serializable = False

    def __init__(
        self, devices: Sequence[Any], sizes: tuple[int, ...], followers: Followers
    ) -> None:
        super().__init__(devices, sizes)
        self._devices, self._followers = devices, followers
        self._testing = False

    def put(self, host: Host, sharding: Sharding) -> jax.Array:
        def shards(other: int) -> list[memoryview]:
            parts = link.regions(sharding, host.shape, self._followers.process_of(other))
            return [arrays.to_bytes(host[link.slices(part)]) for part in parts]

        number, split = self._followers.new_id(), link.describe(sharding)
        # A copy, so that a shard on the CPU does not keep the whole tensor alive.
        array = jax.make_array_from_callback(host.shape, sharding, lambda at: np.array(host[at]))
        self._followers.remember(jax.block_until_ready(array), number)
        put = SliceFrame.Put(id=number, dtype=host.dtype.name, shape=host.shape, split=split)
        self._followers.ask(SliceFrame(put=put), shards)
        return array

    def fetch(self, array: jax.Array) -> Host:
        whole = super().fetch(array)
        if not array.is_fully_replicated:
            replies = self._followers.ask(SliceFrame(fetch=self._followers.id_of(array)))
            for host, data in replies.items():
                parts = link.regions(array.sharding, array.shape, self._followers.process_of(host))
                for part, shard in link.unpack(data, parts, array.dtype).items():
                    whole[link.slices(part)] = shard
        return whole

    def compile(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        results: Any = None,
        donate: Sequence[int] = (),
    ) -> Compiled:
        placed = self._placed(arguments)
        leaves = jax.tree.leaves(placed)
        taken: Any = jax.tree.structure(placed)
        owners = [n for n, argument in enumerate(placed) for _ in jax.tree.leaves(argument)]
        donated = [position for position, owner in enumerate(owners) if owner in donate]
        trees = []

        def flat(*values: jax.Array) -> tuple[jax.Array, ...]:
            result = function(*taken.unflatten(values))
            trees.append(jax.tree.broadcast(results or self.replicated, result))
            return tuple(jax.tree.leaves(result))

        data = link.export(flat, leaves, self.platform)
        takes, gives = [leaf.sharding for leaf in leaves], jax.tree.leaves(trees[0])
        given: Any = jax.tree.structure(trees[0])
        followers = self._followers
        order = SliceFrame.Compile(
            id=followers.new_id(),
            arguments=map(link.describe, takes),
            results=map(link.describe, gives),
            donated=donated,
        )
        replies = followers.command(SliceFrame(compile=order), lambda _: [data])
        try:
            try:
                xla = link.compile_exported(data, takes, gives, donated)
            finally:
                followers.collect(replies)
        except BaseException:
            followers.forget([order.id])
            raise
        followers.remember(xla, order.id)
        scratch_bytes = Compiled(xla, xla).scratch_bytes

        def call(*values: Any) -> Any:
            pairs = zip(taken.flatten_up_to(values), takes, strict=True)
            spread = [self._spread(value, sharding) for value, sharding in pairs]
            run = SliceFrame.Run(
                executable=order.id,
                arguments=map(followers.id_of, spread),
                results=[followers.new_id() for _ in gives],
                scratch_bytes=scratch_bytes,
            )
            return given.unflatten(self._run(xla, run, spread, donated))

        return Compiled(call, xla)

    def _spread(self, value: Any, sharding: Sharding) -> Any:
        return value if self._followers.id_of(value) else self.put(np.asarray(value), sharding)

    def _run(
        self, xla: Any, run: SliceFrame.Run, arguments: list[Any], donated: Sequence[int]
    ) -> list[jax.Array]:
        with MESH_LOCK:
            self._prepare(run, arguments)
            try:
                made = self._followers.run(run, lambda: jax.block_until_ready(xla(*arguments)))
            except jax.errors.JaxRuntimeError as error:
                self._followers.forget(run.results)
                self._settle_donations([arguments[n] for n in donated])
                self._test_collectives(error)
                raise
        return list(map(self._followers.remember, made, run.results))

    def _prepare(self, run: SliceFrame.Run, arguments: list[Any]) -> None:
        """Raises unless every host could start the run. Nothing has changed then."""
        self._followers.check()
        try:
            link.check_startable(self._devices, arguments, run.scratch_bytes)
        except (MemoryError, RuntimeError) as error:
            raise jax.errors.JaxRuntimeError(f"{link.cause_of(error)} on host 0") from None
        self._followers.ask(SliceFrame(prepare=run))

    def _settle_donations(self, donated: list[Any]) -> None:
        """What a failed run has used up on any host is gone on all, so that its owner knows."""
        try:
            self._prepare(SliceFrame.Run(arguments=map(self._followers.id_of, donated)), donated)
        except jax.errors.JaxRuntimeError:
            for array in donated:
                array.delete()

    def _test_collectives(self, failure: Exception) -> None:
        """A run that broke off may have left the hosts out of step. Then the slice must end."""
        if self._testing:
            return
        self._testing = True
        try:
            numbers = np.array([secrets.randbits(20) for _ in range(self.size)], np.int32)
            numbers = numbers.reshape(self.sizes)
            like = jax.ShapeDtypeStruct(self.sizes, np.int32, sharding=self.split(*AXES))
            found = self.compile(_sums, [like]).call(numbers)
            in_step = all(map(np.array_equal, map(self.fetch, found), _sums(numbers)))
        except jax.errors.JaxRuntimeError:
            in_step = False
        finally:
            self._testing = False
        if not in_step:
            self._followers.give_up(f"a failed run broke its collectives ({first_line(failure)})")


def _sums(numbers: Any) -> list[Any]:
    """One along each group of devices that a program's collectives use."""
    return [numbers.sum(axes, np.int32) for axes in (0, 1, 2, (0, 1), None)]
