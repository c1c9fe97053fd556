"""Where the time of a remote call went."""

from dataclasses import asdict, dataclass

from tensoryard.client.executor import display


@dataclass(repr=False)
class Timings:
    """The phases of one call, in seconds. They do not overlap.

    Attributes:
        export: Tracing the model, here.
        transfer: Moving weights, arguments and results, and the round trips themselves.
        queue: Waiting for a worker or for device memory.
        compile: Compiling, or reading a cached executable.
        run: Running on the device.
    """

    export: float = 0.0
    transfer: float = 0.0
    queue: float = 0.0
    compile: float = 0.0
    run: float = 0.0

    @property
    def total(self) -> float:
        return self.export + self.transfer + self.queue + self.compile + self.run

    def __repr__(self) -> str:
        return f"<Timings: {', '.join(f'{name} {value}' for name, value in self._rows())}>"

    def _repr_html_(self) -> str:
        return display.table("Timings", self._rows())

    def _rows(self) -> list[tuple[str, str]]:
        phases = asdict(self) | {"total": self.total}
        return [(name, display.duration(seconds)) for name, seconds in phases.items()]
