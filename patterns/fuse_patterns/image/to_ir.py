"""The expressions that the matchers found for a site become values of a row program."""

from collections.abc import Mapping, Sequence

from fuse_kernels.ir import images
from fuse_kernels.ir.nodes import CORE, Index, Value, lanes_of, number, walk
from fuse_kernels.ir.primitives import ROUNDINGS
from fuse_kernels.sizes import plain
from fuse_patterns.fx.nodes import fake
from fuse_patterns.fx.pointwise import COUNT, SUM, Call, Expression, Operand, X, rounded

from .site import ImageSite


class ImageToIR:
    """`total` is the sum in front of the site's core, and `result` what follows it."""

    def __init__(self, site: ImageSite) -> None:
        self.shape, norm = site.total.x.shape, site.norm
        self.names: dict[Operand, str] = {}
        x = self.total = self._value(site.total.expression, {X: self._value(site.total.x, {})})
        known: dict[str, Value] = {}
        if norm and norm.groups:
            x = Value(CORE, x)
        elif norm:
            channels, count = images.variables(self.shape)[1], plain(self.shape[1])
            known = {COUNT: number(count) if isinstance(count, int) else Value("size", Index.of(count))}
            summed = known | {SUM: Value("sum", x, channels)}
            known[SUM] = Value("sum", self._after(norm.square, x, summed), channels)
            x = self._after([norm.centre], x, summed)
        narrowed = fake(site.end).dtype != fake(site.chain.end).dtype
        self.result = self._after([*site.chain.statements, rounded(X, site.end) if narrowed else X], x, known)

    def name(self, operand: Operand) -> str:
        return self.names.setdefault(operand, f"x{len(self.names)}")

    def _after(self, statements: Sequence[Expression], x: Value, known: Mapping[str, Value]) -> Value:
        """Each statement gives the next its X."""
        for statement in statements:
            x = self._value(statement, {**known, X: x})
        return x

    def _value(self, expression: Expression, known: Mapping[str, Value]) -> Value:
        match expression:
            case Operand():
                name, repeats = self.name(expression), expression.repeats
                if repeats:
                    return images.load_enlarged(name, self.shape, repeats, expression.skipped)
                if expression.edges:
                    return images.load_replicated(name, images.variables(self.shape), self.shape, expression.edges)
                return images.load(name, expression.shape, self.shape)
            case Call(function=function, args=args):
                return _called(function, *(self._value(arg, known) for arg in args))
            case str():
                return known[expression]
        return number(expression)  # type: ignore[arg-type]


def _called(function: str, *args: Value) -> Value:
    """A position's channels share the reciprocal of their statistic. A true division takes five more instructions."""
    if function in ROUNDINGS.values() and args[0].op == function:
        return args[0]
    if function == "div" and lanes_of(args[0]) and not lanes_of(args[1]) and any(v.op == "sum" for v in walk(args[1:])):
        return Value("mul", args[0], Value("div", number(1), args[1]))
    return Value(function, *args)
