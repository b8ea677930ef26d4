"""SIMD instructions for kernels: `Lanes` holds eight float64, and a tile is eight `Lanes`.

LLVM's own vectoriser leaves loops as short as a pool of 20 arms scalar, so the kernels say what they
mean. LLVM lowers these to whatever vectors the CPU has. Offsets are into a flat float64 array and are
not checked.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]
from numba import extending, types
from numba.core import cgutils

WIDTH = 8

_numba: Any = extending
_types: Any = types
_builders: Any = cgutils
_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


class _LanesType(_types.Type):  # type: ignore[misc]
    pass


@_numba.register_model(_LanesType)
class _LanesModel(_numba.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


_LANES = _LanesType("Lanes")
_TILE = _types.UniTuple(_LANES, WIDTH)
_ARRAY = _types.Array(_types.float64, 1, "C", readonly=True)  # a writable array converts to this
_FLOAT, _INT = _types.float64, _types.int64


def _instruction(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make a function of an IR builder and IR values callable from kernels. Arrays arrive as pointers."""

    def define(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
            pairs = zip(signature.args, values, strict=True)
            plain = [context.make_array(k)(context, builder, v).data if k == _ARRAY else v for k, v in pairs]
            return emit(builder, *plain) or context.get_dummy_value()

        _numba.type_callable(emit)(lambda _: _typer(signature))
        _numba.lower_builtin(emit, *signature.args)(lower)
        return emit

    return define


def _typer(signature: Any) -> Any:
    """numba reads the number of arguments from the function that types a call."""
    return [
        lambda a: signature,
        lambda a, b: signature,
        lambda a, b, c: signature,
        lambda a, b, c, d: signature,
        lambda a, b, c, d, e: signature,
    ][len(signature.args) - 1]


def _llvm(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(_builders.get_or_insert_function(builder.module, kind, f"llvm.{name}"), values)


def _address(builder: Any, array: Any, offset: Any) -> Any:
    return builder.bitcast(builder.gep(array, [offset]), _VECTOR.as_pointer())


def _bits(builder: Any, comparison: str, left: Any, right: Any) -> Any:
    flags = builder.fcmp_ordered(comparison, left, spread(builder, right))
    return builder.zext(builder.bitcast(flags, ir.IntType(WIDTH)), _INT64)


@_instruction(_LANES(_ARRAY, _INT))
def load(builder: Any, array: Any, offset: Any) -> Any:
    return builder.load(_address(builder, array, offset), align=8)


@_instruction(_types.none(_ARRAY, _INT, _LANES))
def store(builder: Any, array: Any, offset: Any, value: Any) -> None:
    builder.store(value, _address(builder, array, offset), align=8)


@_instruction(_LANES(_FLOAT))
def spread(builder: Any, value: Any) -> Any:
    """The number in every lane."""
    first = builder.insert_element(_VECTOR(ir.Undefined), value, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, WIDTH)([0] * WIDTH))


@_instruction(_LANES(_ARRAY, _INT))
def broadcast(builder: Any, array: Any, offset: Any) -> Any:
    """`array[offset]` in every lane."""
    return spread(builder, builder.load(builder.gep(array, [offset])))


@_instruction(_LANES(_INT))
def only(builder: Any, lane: Any) -> Any:
    """One in the given lane and zero in the others."""
    numbers = _VECTOR([float(number) for number in range(WIDTH)])
    wanted = spread(builder, builder.sitofp(lane, ir.DoubleType()))
    return builder.uitofp(builder.fcmp_ordered("==", numbers, wanted), _VECTOR)


@_instruction(_LANES(_LANES, _LANES, _LANES))
def fma(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return _llvm(builder, "fmuladd.v8f64", _VECTOR, left, right, addend)


@_instruction(_LANES(_LANES, _LANES))
def maximum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


@_instruction(_LANES(_LANES, _LANES))
def minimum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


@_instruction(_LANES(_LANES, _LANES))
def following(builder: Any, value: Any, after: Any) -> Any:
    """In each lane the next one of `value`, and in the last the first of `after`."""
    return builder.shuffle_vector(value, after, ir.VectorType(_INT32, WIDTH)(list(range(1, WIDTH + 1))))


@_instruction(_LANES(_LANES))
def sqrt(builder: Any, value: Any) -> Any:
    return _llvm(builder, "sqrt.v8f64", _VECTOR, value)


def _reduce(builder: Any, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
    for distance in (4, 2, 1):
        swap = ir.VectorType(_INT32, WIDTH)([lane ^ distance for lane in range(WIDTH)])
        value = combine(value, builder.shuffle_vector(value, value, swap))
    return builder.extract_element(value, _INT32(0))


@_instruction(_FLOAT(_LANES))
def largest(builder: Any, value: Any) -> Any:
    return _reduce(builder, value, lambda left, right: maximum(builder, left, right))


@_instruction(_FLOAT(_LANES))
def total(builder: Any, value: Any) -> Any:
    return _reduce(builder, value, builder.fadd)


@_instruction(_INT(_LANES, _FLOAT))
def equal(builder: Any, value: Any, number: Any) -> Any:
    """A bit for each lane that equals the number."""
    return _bits(builder, "==", value, number)


@_instruction(_INT(_LANES, _FLOAT))
def above(builder: Any, value: Any, number: Any) -> Any:
    """A bit for each lane that exceeds the number."""
    return _bits(builder, ">", value, number)


@_instruction(_INT(_INT))
def count_bits(builder: Any, bits: Any) -> Any:
    return _llvm(builder, "ctpop.i64", _INT64, bits)


@_instruction(_INT(_INT))
def lowest_bit(builder: Any, bits: Any) -> Any:
    return _llvm(builder, "cttz.i64", _INT64, bits, ir.IntType(1)(0))


@_instruction(_TILE(_LANES))
def repeat(builder: Any, value: Any) -> Any:
    """A tile with the value in every row."""
    return _builders.pack_array(builder, [value] * WIDTH)


@_instruction(_TILE(_ARRAY, _INT, _INT, _TILE, _TILE))
def tile_fma(builder: Any, array: Any, offset: Any, stride: Any, factor: Any, addend: Any) -> Any:
    """Row `i` is `array[offset + i * stride] * factor[i] + addend[i]`."""
    rows = []
    for row in range(WIDTH):
        scale = broadcast(builder, array, builder.add(offset, builder.mul(stride, _INT64(row))))
        rows.append(fma(builder, scale, *(builder.extract_value(tile, row) for tile in (factor, addend))))
    return _builders.pack_array(builder, rows)


@_instruction(_types.none(_ARRAY, _INT, _INT, _TILE))
def store_tile(builder: Any, array: Any, offset: Any, stride: Any, tile: Any) -> None:
    for row in range(WIDTH):
        at = builder.add(offset, builder.mul(stride, _INT64(row)))
        store(builder, array, at, builder.extract_value(tile, row))


def _arithmetic(symbol: Any, name: str) -> None:
    _numba.type_callable(symbol)(lambda _: lambda a, b: _LANES if a == b == _LANES else None)
    _numba.lower_builtin(symbol, _LANES, _LANES)(lambda _, builder, __, pair: getattr(builder, name)(*pair))


_arithmetic(operator.add, "fadd")
_arithmetic(operator.sub, "fsub")
_arithmetic(operator.mul, "fmul")
_arithmetic(operator.truediv, "fdiv")
