"""The `xp` that an elementwise function is given, to turn it into vector code.

The elementary functions are Taylor series after a reduction of the argument. They are right to a
few units in the last place, and keep NaN and infinity. Subnormal numbers count as 0.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from .ir import FLAG, Code, Value, Variable

_LN2 = Fraction("0.693147180559945309417232121458176568075500134360255")
_PI = Fraction("3.141592653589793238462643383279502884197169399375106")


def _parts(constant: Fraction, bits: int, count: int) -> list[float]:
    """Numbers that add up to `constant`. All but the last are short, to multiply exactly."""
    parts = []
    for i in range(1, count):
        parts.append(Fraction(round(constant * 2 ** (bits * i - 2)), 2 ** (bits * i - 2)))
        constant -= parts[-1]
    return [float(part) for part in (*parts, constant)]


class VectorNamespace:
    def __init__(self, code: Code) -> None:
        self._code, self._is_double = code, code.real.size == 8
        info = np.finfo(f"f{code.real.size}")
        self._fraction_bits, self._bias = int(info.nmant), int(info.maxexp) - 1
        self._integer = f"i{info.bits}"

    def _real(self, x: Any) -> Value:
        return self._code.convert(x, self._code.real)

    def astype(self, x: Value, dtype: Any) -> Value:
        return self._real(x)

    def where(self, flag: Value, yes: Any, no: Any) -> Value:
        return self._code.select(flag, yes, no)

    def maximum(self, a: Any, b: Any) -> Value:
        a, b = self._real(a), self._real(b)
        return self.where(b != b, b, self.where(a < b, b, a))

    def minimum(self, a: Any, b: Any) -> Value:
        a, b = self._real(a), self._real(b)
        return self.where(b != b, b, self.where(a > b, b, a))

    def clip(self, x: Value, min: Any = None, max: Any = None) -> Value:
        x = x if min is None else self.maximum(x, min)
        return x if max is None else self.minimum(x, max)

    def abs(self, x: Any) -> Value:
        return abs(self._real(x))

    def sign(self, x: Value) -> Value:
        return self.where(x > 0, 1, self.where(x < 0, -1, x))

    def square(self, x: Any) -> Value:
        return self._real(x) ** 2

    def sqrt(self, x: Any) -> Value:
        return self._code.real_function("sqrt", x)

    # The elementary functions.

    def _multiply_add(self, a: Any, b: Any, c: Any) -> Value:
        return self._code.real_function("fmuladd", a, b, c)

    def _polynomial(self, x: Value, coefficients: Sequence[float]) -> Value:
        if len(coefficients) > 8:  # Two chains of half the length do not wait for each other.
            even, odd = (self._polynomial(x * x, coefficients[i::2]) for i in (0, 1))
            return self._multiply_add(odd, x, even)
        total = self._real(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            total = self._multiply_add(total, x, coefficient)
        return total

    def _bits(self, x: Any) -> Value:
        return self._code.cast("bitcast", self._real(x), self._integer)

    def _from_bits(self, bits: Value) -> Value:
        return self._code.cast("bitcast", bits, self._code.real.element)

    @property
    def _rounder(self) -> float:
        """Adding this rounds a small number, and leaves the integer in the sum's last bits."""
        return 1.5 * 2.0**self._fraction_bits

    def _reduced(self, x: Value, multiple: Value, constant: Fraction, parts: int) -> Value:
        """`x - multiple * constant`, without cancellation."""
        for part in _parts(constant, self._fraction_bits // 2, parts):
            x = self._multiply_add(multiple, -part, x)
        return x

    def _exp_parts(self, x: Value) -> tuple[Value, Value]:
        """`exp(x) = 2**n * (1 + series)`: that series, and `2**(n - 1)`, as `2**n` may overflow."""
        # The sum's last bits are the exponent field of `2**(n - 1)`.
        rounder = self._rounder + self._bias - 1
        shifted = self._multiply_add(x, 1 / math.log(2), rounder)
        rest, terms = self._reduced(x, shifted - rounder, _LN2, 2), 13 if self._is_double else 7
        series = rest * self._polynomial(rest, [1 / math.factorial(k + 1) for k in range(terms)])
        return series, self._from_bits(self._bits(shifted) << self._fraction_bits)

    def _within_exp(self, x: Any) -> Value:
        """At these two limits the exponent field is that of 0, and that of infinity."""
        return self.clip(
            self._real(x), *(n * math.log(2) for n in (1 - self._bias, self._bias + 2))
        )

    def exp(self, x: Any) -> Value:
        series, half = self._exp_parts(self._within_exp(x))
        return self._multiply_add(series, 2, 2) * half

    def expm1(self, x: Any) -> Value:
        series, half = self._exp_parts(self._within_exp(x))
        power = self._multiply_add(series, 2, 2) * half
        return self.where(self.abs(x) < 0.34, series, power - 1)  # There, `n` is 0.

    def tanh(self, x: Any) -> Value:
        series, half = self._exp_parts(2 * self.minimum(self.abs(x), 20))
        grown = self._multiply_add(series, half, half - 0.5)  # `expm1(2 * abs(x)) / 2`
        return self._code.real_function("copysign", grown / (grown + 1), x)

    def log(self, x: Any) -> Value:
        # `x = 2**n * m` with `m` near 1, and `log(m) = 2 * atanh((m - 1) / (m + 1))`.
        x = self._real(x)
        n = (self._bits(x) - self._bits(math.sqrt(0.5))) >> self._fraction_bits
        m = self._from_bits(self._bits(x) - (n << self._fraction_bits))
        whole = self._from_bits(n + self._bits(self._rounder)) - self._rounder
        ratio, terms = (m - 1) / (m + 1), 11 if self._is_double else 5
        series = ratio * self._polynomial(ratio**2, [2 / (2 * k + 1) for k in range(terms)])
        special = self.where(x == 0, -math.inf, self.where(x < 0, math.nan, x))
        usual = self._multiply_add(whole, math.log(2), series)
        return self.where((x > 0) & (x < math.inf), usual, special)

    def log1p(self, x: Any) -> Value:
        rounded = self._real(x) + 1
        lost = (x - (rounded - 1)) / rounded
        return self.log(rounded) + self.where((rounded > 0) & (rounded < math.inf), lost, 0)

    def sin(self, x: Any) -> Value:
        return self._wave("sin", self._real(x), 0.0)

    def cos(self, x: Any) -> Value:
        return self._wave("cos", self._real(x), 0.5)

    def _wave(self, name: str, x: Value, shift: float) -> Value:
        """`sin(x + shift * pi)`."""
        code, shifted = self._code, self._multiply_add(x, 1 / math.pi, shift) + self._rounder
        whole, n = shifted - self._rounder, self._bits(shifted)
        rest, terms = self._reduced(x, whole - shift, _PI, 4), 11 if self._is_double else 7
        coefficients = [(-1) ** k / math.factorial(2 * k + 1) for k in range(terms)]
        series = rest * self._polynomial(rest**2, coefficients)
        result = Variable(self.where((n & 1) == 0, series, -series))
        # Far out, the reduction is no longer exact. The C library's slow function takes over.
        far = abs(x) > 2.0 ** (self._fraction_bits // 2)
        with code.when(
            code.intrinsic(f"vector.reduce.or.v{far.type.lanes}i1", FLAG, far), is_rare=True
        ):
            result.set(self.where(far, code.real_function(name, x), result.get()))
        return result.get()
