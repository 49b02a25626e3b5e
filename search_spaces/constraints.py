"""Constraints: a small expression language, parsed with `ast` and worked out here, never by `eval`."""

import ast
import operator
from collections.abc import Callable, Mapping
from typing import Any

from search_spaces.errors import SpaceError
from search_spaces.ranges import plain

Expression = Callable[[Mapping[str, Any]], Any]

MAX_CHARACTERS = 500
MAX_MAGNITUDE = 1e100

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_UNARY: dict[type, Callable[[Any], Any]] = {ast.Not: operator.not_, ast.USub: operator.neg, ast.UAdd: operator.pos}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.eq,
    ast.IsNot: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"abs": abs, "len": len, "max": max, "min": min, "sum": sum}
_WORDS = {"true": True, "false": False, "null": None}


class Constraint:
    """A yes-or-no expression over settings. `names` are the settings that it reads."""

    def __init__(self, text: Any) -> None:
        if not isinstance(text, str) or len(text) > MAX_CHARACTERS:
            raise SpaceError(
                f"the constraint {str(text)[:60]!r} must be text of at most {MAX_CHARACTERS} characters, "
                'such as "task.width % 8 == 0".'
            )
        self.text = text
        self.names: list[str] = []
        try:
            self._expression = self._compile(ast.parse(text.strip(), mode="eval").body)
        except SpaceError:
            raise
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise SpaceError(f'the constraint {text!r} cannot be read. Write it like "task.width % 8 == 0".') from None
        if not self.names:
            raise SpaceError(f"the constraint {text!r} names no setting, so it would have no effect. Remove it.")

    def holds(self, values: Mapping[str, Any]) -> bool:
        """Whether the constraint is met. It is not where the expression divides by zero or overflows."""
        try:
            result = self._expression(values)
        except ArithmeticError:
            return False
        except (TypeError, ValueError, LookupError) as error:
            raise SpaceError(
                f"the constraint {self.text!r} cannot be worked out for {dict(values)}: {error}. "
                'Guard that case, as in "x == null or x < 1".'
            ) from None
        if not isinstance(result, bool):
            raise SpaceError(f"the constraint {self.text!r} gives {result!r}, not true or false. Add a comparison.")
        return result

    def _compile(self, node: ast.expr) -> Expression:
        match node:
            case ast.Constant(value=value) if isinstance(value, int | float | str | None):
                return lambda _: value
            case ast.Name(id=word) if word in _WORDS:
                return lambda _: _WORDS[word]
            case ast.Name() | ast.Attribute() if name := _dotted(node):
                if name not in self.names:
                    self.names.append(name)
                return lambda values: plain(values[name])
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return self._apply(lambda *parts: list(parts), *items)
            case ast.Subscript(value=items, slice=index):
                return self._apply(operator.getitem, items, index)
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _UNARY:
                return self._apply(_UNARY[type(op)], operand)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
                return self._apply(lambda a, b: _calculate(type(op), a, b), left, right)
            case ast.Compare(left=left, ops=ops, comparators=others):
                tests = [_COMPARISONS[type(op)] for op in ops]
                return self._apply(lambda *v: all(map(operator.call, tests, v, v[1:])), left, *others)
            case ast.BoolOp(op=op, values=operands):
                parts = [self._compile(part) for part in operands]
                join = all if isinstance(op, ast.And) else any
                return lambda values: join(part(values) for part in parts)
            case ast.Call(func=ast.Name(id=function), args=arguments, keywords=[]) if function in _FUNCTIONS:
                return self._apply(_FUNCTIONS[function], *arguments)
        raise SpaceError(
            f"the constraint {self.text!r} may not contain {ast.unparse(node)!r}. Use settings, numbers, quoted text, "
            f"lists, + - * / // % **, comparisons, in, and, or, not, {', '.join(_FUNCTIONS)}."
        )

    def _apply(self, function: Callable[..., Any], *nodes: ast.expr) -> Expression:
        parts = [self._compile(node) for node in nodes]
        return lambda values: function(*(part(values) for part in parts))


def _dotted(node: ast.expr) -> str | None:
    if isinstance(node, ast.Attribute):
        return (head := _dotted(node.value)) and f"{head}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _calculate(op: type, left: Any, right: Any) -> Any:
    """Arithmetic on numbers of bounded size only, so that `9**9**9` and `"a" * 10**12` cost nothing."""
    if not (isinstance(left, int | float) and isinstance(right, int | float)):
        raise TypeError(f"arithmetic needs numbers, not {left!r} and {right!r}")
    if op is ast.Pow and abs(float(left) ** float(right)) > MAX_MAGNITUDE:
        raise OverflowError
    result = _ARITHMETIC[op](left, right)
    if isinstance(result, complex) or abs(result) > MAX_MAGNITUDE:
        raise OverflowError
    return result
