"""Parse a formula, and evaluate its factors on one site's rows.

A factor may only use functions of a single row. Anything else, such as `center(age)`, would be
fitted to each site's own data, and the pooled model would be wrong without any sign of it.
"""

import ast
import re
from dataclasses import dataclass
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.parser.types import Factor, Term

from secagg._util.checks import shown
from secagg.errors import UsageError
from secagg.stats.columns import Column, select
from secagg.stats.pool import Array

_ROWWISE = {name: f for name, f in vars(np).items() if isinstance(f, np.ufunc) and not f.signature}
_FUNCTIONS: dict[str, Any] = {
    "I": lambda values: values,
    **{name: _ROWWISE[name] for name in ("log", "log2", "log10", "exp", "exp2")},
    **{f"np.{name}": f for name, f in _ROWWISE.items()},
    **{f"np.{name}": getattr(np, name) for name in ("clip", "round", "where")},
}
_SYNTAX = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.Constant, ast.operator, ast.unaryop, ast.cmpop)


class Variable(ast.NodeTransformer):
    """A factor of a formula: a column, or an expression whose syntax has been checked."""

    def __init__(self, factor: Factor) -> None:
        self.name: str = factor.expr
        self.columns: list[str] = []
        self.is_categorical = False  # whether it is wrapped in C()
        self.reference: Any = None
        self._names: dict[str, Any] = {"__builtins__": {}}
        node: ast.expr = ast.Name(self.name)
        if factor.eval_method.value != "lookup":
            code = re.sub(r"`([^`]*)`", lambda match: f"Q({match[1]!r})", self.name)
            node = self._unwrap(ast.parse(code, mode="eval").body)
        tree = ast.fix_missing_locations(ast.Expression(self.visit(node)))
        if not self.columns:
            raise UsageError(f"the formula's {self.name} uses no column", option="formula")
        self._code = None if isinstance(tree.body, ast.Name) else compile(tree, "formula", "eval")

    def _unwrap(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Call(ast.Name("C"), [inner], []):
                self.is_categorical = True
                return inner
            case ast.Call(
                ast.Name("C"),
                [
                    inner,
                    ast.Call(ast.Name("Treatment"), [level], [])
                    | ast.Call(ast.Name("Treatment"), [], [ast.keyword("reference", level)]),
                ],
                [],
            ):
                self.is_categorical, self.reference = True, ast.literal_eval(level)
                return inner
            case ast.Call(ast.Name("C")):
                raise UsageError(
                    f"the formula has {self.name}, but only C(x) and C(x, Treatment(level)) can "
                    "be pooled; use one of those",
                    option="formula",
                )
        return node

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.Name(column) | ast.Call(ast.Name("Q"), [ast.Constant(str(column))], []):
                self.columns.append(column)
                return ast.Name(f"x{len(self.columns) - 1}", ast.Load())
            case ast.Call(function, arguments, []) if ast.unparse(function) in _FUNCTIONS:
                called = _FUNCTIONS[ast.unparse(function)]
                if isinstance(called, np.ufunc) and len(arguments) != called.nin:
                    raise UsageError(  # NumPy would write its result to a further argument
                        f"the formula has {ast.unparse(node)}, but {ast.unparse(function)} takes "
                        + ("one argument" if called.nin == 1 else "two arguments; nest the calls"),
                        option="formula",
                    )
                self._names[alias := f"f{len(self._names)}"] = called
                return ast.Call(ast.Name(alias, ast.Load()), [*map(self.visit, arguments)], [])
            case ast.BinOp(op=ast.MatMult()) | ast.Compare(ops=[ast.In() | ast.NotIn()]):
                pass
            case ast.BinOp(left, ast.Add() | ast.Sub() as sign, right):
                # pandas adds booleans by "or", and another site may hold the same as 0 and 1.
                counted = ast.BinOp(ast.Constant(1), ast.Mult(), self.visit(left))
                return ast.BinOp(counted, sign, self.visit(right))
            case _ if isinstance(node, _SYNTAX):
                return self.generic_visit(node)
        raise UsageError(
            f"the formula has {ast.unparse(node)}, which is not known to depend on one row alone, "
            "so each site might compute it differently; use arithmetic and NumPy's elementwise "
            "functions with fixed numbers, as in I((age - 60) / 10), or add a column to the frame",
            option="formula",
        )

    def evaluate(self, frame: pd.DataFrame) -> pd.Series:
        """Return the value in each row. It is missing wherever a column that it uses is."""
        series = [select(frame, name) for name in self.columns]
        if self._code is None:
            return series[0]
        kept = pd.concat(series, axis=1).notna().all(axis=1)
        if not kept.any():
            return pd.Series(None, kept.index, object)
        names = dict(self._names)
        for index, (name, values) in enumerate(zip(self.columns, series, strict=True)):
            column = Column(name, values[kept])  # so that no site's dtype changes the arithmetic
            dtype = {"numbers": float, "booleans": bool}.get(column.kind or "")
            names[f"x{index}"] = column.series.astype(dtype) if dtype else column.series
        try:
            with np.errstate(all="ignore"):
                values = pd.Series(eval(self._code, names), kept.index[kept])
        except (ArithmeticError, TypeError, ValueError) as error:
            raise UsageError(
                f"{self.name} fails with a {type(error).__name__}; check the types of its columns, "
                "and write a power as x ** 2 and a range as (1 < x) & (x < 2)"
            ) from None
        return values.reindex(kept.index)


@dataclass(frozen=True)
class Model:
    """A parsed formula. `variables` starts with the outcome, and a term lists their indices."""

    text: str
    variables: list[Variable]
    terms: list[tuple[int, ...]]

    def matrix(self, values: list[Any]) -> tuple[Array, list[str], list[list[int]]]:
        """Return the design matrix, its names and each term's columns, for evaluated variables."""
        names = [variable.name for variable in self.variables]
        terms = [
            Term(
                [Factor(names[v], eval_method="lookup") for v in term]
                or [Factor("1", eval_method="literal")]
            )
            for term in self.terms
        ]
        frame = pd.DataFrame(dict(zip(names[1:], values[1:], strict=True)), range(len(values[0])))
        matrix = formulaic.Formula(terms).get_model_matrix(
            frame, output="numpy", na_action="ignore", cluster_by="numerical_factors"
        )
        spec = matrix.model_spec
        return (
            np.array(matrix, float),
            list(spec.column_names),
            [spec.term_indices[t] for t in terms],
        )


def parse(text: str) -> Model:
    example = 'one outcome and its covariates, as in "died ~ age + C(sex)"'
    if not isinstance(text, str):
        raise UsageError(f"the formula must be text with {example}", option="formula")
    try:
        parsed = formulaic.Formula(text)
        left, right = getattr(parsed, "lhs", None), getattr(parsed, "rhs", None)
        is_simple = all(isinstance(side, formulaic.SimpleFormula) for side in (left, right))
        if (
            left is None
            or right is None
            or not is_simple
            or [len(term.factors) for term in left] != [1]
            or not len(right)
        ):
            raise UsageError(f"the formula must have {example}", option="formula")
        terms = [
            [f for f in term.factors if f != Factor("1", eval_method="literal")] for term in right
        ]
        factors = list(dict.fromkeys(factor for term in terms for factor in term))
        if (outcome := left[0].factors[0]) in factors:
            raise UsageError(f"the formula has {outcome.expr} on both sides", option="formula")
        variables = [Variable(factor) for factor in [outcome, *factors]]
    except UsageError:
        raise
    except (FormulaicError, SyntaxError, ValueError) as error:
        cause = str(error).splitlines()[0].split(". ")[0].rstrip(".")
        raise UsageError(
            f"cannot read the formula {shown(text)}: {cause}; write {example}", option="formula"
        ) from None
    indices = [tuple(factors.index(factor) + 1 for factor in term) for term in terms]
    return Model(f"{outcome.expr} ~ {right}", variables, indices)
