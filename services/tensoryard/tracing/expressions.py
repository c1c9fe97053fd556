"""torch's symbolic sizes and guards as `Expression` and `Guard` messages."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from tensoryard.api.executor.v1 import program_pb2 as pb
from tensoryard.program import tensors, validate
from tensoryard.tracing import internals

Op = pb.Operation
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# By the name of the class in sympy or torch. A function of many operands folds from the left.
_KINDS = {
    "Add": Op.KIND_ADD,
    "Mul": Op.KIND_MULTIPLY,
    "IntTrueDiv": Op.KIND_DIVIDE,
    "FloatTrueDiv": Op.KIND_DIVIDE,
    "FloorDiv": Op.KIND_FLOOR_DIVIDE,
    "CleanDiv": Op.KIND_FLOOR_DIVIDE,
    "Mod": Op.KIND_MODULO,
    "PythonMod": Op.KIND_MODULO,
    "Pow": Op.KIND_POWER,
    "PowByNatural": Op.KIND_POWER,
    "FloatPow": Op.KIND_POWER,
    "Min": Op.KIND_MINIMUM,
    "And": Op.KIND_MINIMUM,
    "Max": Op.KIND_MAXIMUM,
    "Or": Op.KIND_MAXIMUM,
    "Equality": Op.KIND_EQUAL,
    "StrictLessThan": Op.KIND_LESS,
    "Not": Op.KIND_NOT,
    "floor": Op.KIND_FLOOR,
    "FloorToInt": Op.KIND_FLOOR,
    "ceiling": Op.KIND_CEILING,
    "CeilToInt": Op.KIND_CEILING,
    "TruncToInt": Op.KIND_TRUNCATE,
    "ToFloat": Op.KIND_TO_REAL,
}


class Inexpressible(Exception):
    """A size or a guard has no `Expression`, so `export` falls back to fixed shapes."""


class Expressions:
    """Writes a trace's dynamic sizes and guards into a program, each once, for `export`."""

    def __init__(self, program: pb.Program, inputs: Sequence[tuple[str, torch.Tensor]]) -> None:
        """`inputs` are the names and traced values of the program's first inputs."""
        self._program = program
        self._positions: dict[bytes, int] = {}
        self._symbols: dict[Any, int] = {}
        self._names: dict[str, str] = {}
        self._sizes: list[torch.SymInt] = []
        for position, (name, tensor) in enumerate(inputs):
            for dimension, size in enumerate(tensor.shape):
                if not isinstance(size, torch.SymInt):
                    continue
                self._sizes.append(size)
                symbol = internals.formula(size)
                if symbol.is_Symbol and symbol not in self._symbols:
                    source = pb.InputSize(input=position, dimension=dimension)
                    self._symbols[symbol] = self._add(pb.Expression(input_size=source))
                    self._names[str(symbol)] = f"{name}.shape[{dimension}]"

    def spec(self, tensor: torch.Tensor) -> pb.TensorSpec:
        spec = pb.TensorSpec(dtype=tensors.WIRE_TYPES[tensor.dtype])
        for dimension, size in enumerate(tensor.shape):
            formula = internals.formula(size) if isinstance(size, torch.SymInt) else size
            if isinstance(formula, int) or formula.is_number:
                spec.shape.append(int(formula))
            else:
                spec.shape.append(internals.example(size))
                spec.dynamic_sizes[dimension] = self.position(size)
        return spec

    def position(self, value: object) -> int:
        return self._convert(internals.formula(value))

    def add_guards(self) -> None:
        """Adds all that tracing assumed of the dynamic sizes."""
        for condition in (
            internals.assumptions(self._sizes[0], self._symbols) if self._sizes else ()
        ):
            text = str(condition)
            for symbol in sorted(self._names, key=len, reverse=True):
                text = text.replace(symbol, self._names[symbol])
            position = self._convert(condition)
            self._program.guards.add(expression=position, text=text[: validate.MAX_TEXT_LENGTH])

    def _convert(self, formula: Any) -> int:
        name = type(formula).__name__
        if formula in self._symbols:
            return self._symbols[formula]
        if name in ("BooleanTrue", "BooleanFalse"):
            return self._apply(Op.KIND_NOT, self._add(pb.Expression(integer=int(not formula))))
        if formula.is_Integer and -(2**63) <= int(formula) < 2**63:
            return self._add(pb.Expression(integer=int(formula)))
        if formula.is_Float:
            return self._add(pb.Expression(real=float(formula)))
        operands = [self._convert(operand) for operand in formula.args]
        match name:
            case "Unequality":
                return self._apply(Op.KIND_NOT, self._apply(Op.KIND_EQUAL, *operands))
            case "StrictGreaterThan":
                return self._apply(Op.KIND_LESS, *reversed(operands))
            case "GreaterThan":
                return self._apply(Op.KIND_NOT, self._apply(Op.KIND_LESS, *operands))
            case "LessThan":
                return self._apply(Op.KIND_NOT, self._apply(Op.KIND_LESS, *reversed(operands)))
            case "OpaqueUnaryFn_sqrt":
                return self._apply(Op.KIND_POWER, *operands, self._add(pb.Expression(real=0.5)))
        if name not in _KINDS:
            raise Inexpressible(str(formula))
        if len(operands) == 1:
            return self._apply(_KINDS[name], *operands)
        return functools.reduce(functools.partial(self._apply, _KINDS[name]), operands)

    def _apply(self, kind: "pb.Operation.Kind.ValueType", *operands: int) -> int:
        return self._add(pb.Expression(operation=Op(kind=kind, operands=operands)))

    def _add(self, expression: pb.Expression) -> int:
        key = expression.SerializeToString()
        if key not in self._positions:
            self._positions[key] = len(self._program.expressions)
            self._program.expressions.append(expression)
        return self._positions[key]
