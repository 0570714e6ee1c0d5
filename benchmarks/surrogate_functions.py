"""Published test functions for emulators. Each takes points of the unit cube, one in each row."""

from collections.abc import Callable
from typing import Any

import numpy as np

Function = Callable[[Any], Any]


def _between(u: Any, *ranges: tuple[float, float]) -> Any:
    low, high = np.array(ranges).T
    return (low + (high - low) * u).T


def borehole(u: Any) -> Any:
    """Harper and Gupta (1983)."""
    radii, upper, lower = ((0.05, 0.15), (100, 50_000)), (63_070, 115_600), (63.1, 116)
    r_well, r, t_upper, h_upper, t_lower, h_lower, length, conductivity = _between(
        u, *radii, upper, (990, 1110), lower, (700, 820), (1120, 1680), (9855, 12_045)
    )
    resistance = np.log(r / r_well) * (1 / t_upper + 1 / t_lower)
    return 2 * np.pi * (h_upper - h_lower) / (resistance + 2 * length / r_well**2 / conductivity)


def circuit(u: Any) -> Any:
    """The OTL circuit of Ben-Ari and Steinberg (2007)."""
    b1, b2, feedback, c1, c2, beta = _between(
        u, (50, 150), (25, 70), (0.5, 3), (1.2, 2.5), (0.25, 1.2), (50, 300)
    )
    share = 1 / (1 + feedback / (beta * (c2 + 9)))
    return share * (12 * b2 / (b1 + b2) + 0.74 * (1 + feedback / c1)) + 11.35 * (1 - share)


def piston(u: Any) -> Any:
    """Kenett and Zacks (1998)."""
    mass, surface, start, spring, pressure, ambient, filling = _between(
        u, (30, 60), (0.005, 0.02), (0.002, 0.01), (1e3, 5e3), (9e4, 11e4), (290, 296), (340, 360)
    )
    energy = pressure * start * ambient / filling
    half = (pressure * surface + 19.62 * mass - spring * start / surface) / 2
    stroke = (np.sqrt(half**2 + spring * energy) - half) / spring
    return 2 * np.pi * np.sqrt(mass / (spring + energy / stroke**2))


def wing(u: Any) -> Any:
    """The wing weight of Forrester, Sobester and Keane (2008)."""
    area, fuel, aspect, sweep, pressure = _between(
        u[:, :5], (150, 200), (220, 300), (6, 10), (-10, 10), (16, 45)
    )
    taper, thickness, load, gross, paint = _between(
        u[:, 5:], (0.5, 1), (0.08, 0.18), (2.5, 6), (1700, 2500), (0.025, 0.08)
    )
    cosine = np.cos(np.radians(sweep))
    factors = area, fuel, aspect, cosine, pressure, taper, 100 * thickness, load * gross
    powers = np.array([0.758, 0.0035, 0.6, -0.9, 0.006, 0.04, -0.3, 0.49])
    return 0.036 * np.exp(powers @ np.log(factors)) + area * paint


def friedman(u: Any) -> Any:
    """Friedman (1991). Five of its ten inputs do nothing."""
    bends = 10 * np.sin(np.pi * u[:, 0] * u[:, 1]) + 5 * (2 * u[:, 2] - 1) ** 2
    return bends + u[:, 3:5] @ [10, 5]


def franke(u: Any) -> Any:
    """Franke (1979)."""
    x, y = 9 * u.T
    return (
        0.75 * np.exp(-((x - 2) ** 2 + (y - 2) ** 2) / 4)
        + 0.75 * np.exp(-((x + 1) ** 2) / 49 - (y + 1) / 10)
        + 0.5 * np.exp(-((x - 7) ** 2 + (y - 3) ** 2) / 4)
        - 0.2 * np.exp(-((x - 4) ** 2) - (y - 7) ** 2)
    )


def _hartmann(u: Any, steepness: list[list[float]], centres: list[list[int]]) -> Any:
    squares = (u[:, None] - np.array(centres) / 1e4) ** 2
    return -np.exp(-(squares * steepness).sum(axis=2)) @ [1, 1.2, 3, 3.2]


def hartmann3(u: Any) -> Any:
    """Hartmann (1973): four wells."""
    centres = [[3689, 1170, 2673], [4699, 4387, 7470], [1091, 8732, 5547], [381, 5743, 8828]]
    return _hartmann(u, [[3, 10, 30], [0.1, 10, 35]] * 2, centres)


def hartmann6(u: Any) -> Any:
    steepness = [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
    centres = [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
    return _hartmann(u, steepness, centres)


def gramacy(u: Any) -> Any:
    """Gramacy and Lee (2008): a peak and a well in one corner of a plain."""
    x, y = 8 * u.T - 2
    return x * np.exp(-(x**2) - y**2)


def product_peak(u: Any) -> Any:
    """Genz (1984)."""
    return np.prod(1 / (1 + ([6, 5, 4, 3] * (u - [0.3, 0.6, 0.45, 0.7])) ** 2), axis=1)


def ishigami(u: Any) -> Any:
    """Ishigami and Homma (1990)."""
    x, y, z = np.pi * (2 * u.T - 1)
    return np.sin(x) * (1 + z**4 / 10) + 7 * np.sin(y) ** 2


def branin(u: Any) -> Any:
    """Branin (1972)."""
    x, y = _between(u, (-5, 10), (0, 15))
    valley = y - 5.1 * (x / 2 / np.pi) ** 2 + 5 * x / np.pi - 6
    return valley**2 + (10 - 1.25 / np.pi) * np.cos(x) + 10


def robot_arm(u: Any) -> Any:
    """An and Owen (2001): the reach of four segments."""
    return np.abs(np.sum(u[:, :4] * np.exp(2j * np.pi * u[:, 4:].cumsum(axis=1)), axis=1))


def sobol(u: Any) -> Any:
    """Sobol's g-function, which has a kink along each input."""
    damping = np.array([0, 1, 4.5, 9, 99, 99])
    return np.prod((np.abs(4 * u - 2) + damping) / (1 + damping), axis=1)


def corner_peak(u: Any) -> Any:
    """Genz (1984)."""
    return (1 + u @ [0.6, 0.45, 0.3, 0.25, 0.15]) ** -6.0


def gaussian_peak(u: Any) -> Any:
    """Genz (1984)."""
    return np.exp(-(([5, 4, 3] * (u - [0.4, 0.65, 0.5])) ** 2).sum(axis=1))


def currin(u: Any) -> Any:
    """Currin and others (1988)."""
    x, y = u.T
    ratio = np.polyval([2300, 1900, 2092, 60], x) / np.polyval([100, 500, 4, 20], x)
    return -np.expm1(-0.5 / y) * ratio


def camel(u: Any) -> Any:
    """The six-hump camel of Dixon and Szegő (1978)."""
    x, y = _between(u, (-2, 2), (-1, 1))
    return 4 * x**2 - 2.1 * x**4 + x**6 / 3 + x * y + 4 * y**2 * (y**2 - 1)


def dette(u: Any) -> Any:
    """Dette and Pepelyshev (2010), in eight dimensions."""
    x, y, z = u[:, :3].T
    curved = 4 * (x - 2 + 8 * y * (1 - y)) ** 2 + (3 - 4 * y) ** 2
    tail = np.log1p(u[:, 2:].cumsum(axis=1))[:, 1:] @ np.arange(4, 9)
    return curved + 16 * np.sqrt(z + 1) * (2 * z - 1) ** 2 + tail


def oscillatory(u: Any) -> Any:
    """Genz (1984)."""
    return np.cos(1 + u @ [4, 3, 2.5, 2, 1, 0.5])


def forrester(u: Any) -> Any:
    """Forrester, Sobester and Keane (2008)."""
    return (6 * u[:, 0] - 2) ** 2 * np.sin(12 * u[:, 0] - 4)


# Each function with its number of inputs. The last group played no part in choosing the defaults.
GROUPS: dict[str, dict[Function, int]] = {
    "engineering": {borehole: 8, circuit: 6, piston: 7, wing: 10, friedman: 10, franke: 2},
    "peaks": {hartmann3: 3, hartmann6: 6, gramacy: 2, product_peak: 4},
    "waves and kinks": {ishigami: 3, branin: 2, robot_arm: 8, sobol: 6},
    "unseen": {corner_peak: 5, gaussian_peak: 3, currin: 2, camel: 2, dette: 8, oscillatory: 6},
}
# Those for optimisation, each with its number of inputs and its least value.
MINIMA = {
    branin: (2, 0.39788735773),
    hartmann3: (3, -3.86277978733),
    hartmann6: (6, -3.32236801142),
}
