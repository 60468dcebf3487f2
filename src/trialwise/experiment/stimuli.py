"""Twelve stimuli that differ only in shape, as SVG paths with coordinates from -50 to 50."""

from collections.abc import Iterable, Iterator
from itertools import product

import numpy as np

_TWO_PI_I = 2j * np.pi


def _format_path(points: Iterable[complex], *, closed: bool = True) -> str:
    return "M" + "L".join(f"{z.real:.1f} {z.imag:.1f}" for z in points) + "Z" * closed


def _draw_polygon(centre: complex, radius: float, vertex_count: int = 40, phase: float = 0) -> str:
    return _format_path(
        centre - 1j * radius * np.exp(_TWO_PI_I * (np.arange(vertex_count) + phase) / vertex_count)
    )


def _generate_fractal_centres(
    offsets: Iterable[complex], scale: float, depth: int
) -> Iterator[complex]:
    """The centres of a self-similar figure's smallest parts."""
    for offset_sequence in product(list(offsets), repeat=depth):
        yield sum(offset * scale**k for k, offset in enumerate(offset_sequence))


def _draw_koch_snowflake() -> str:
    points = -40j * np.exp(_TWO_PI_I * np.arange(4) / 3)
    generator = np.array([0, 1 / 3, 1 / 2 - 1j * 3**0.5 / 6, 2 / 3])
    for _ in range(3):
        points = np.append((points[:-1, None] + np.diff(points)[:, None] * generator), points[-1])
    return _format_path(points)


def _draw_tree(root: complex = 40j, branch: complex = -26j, depth: int = 4) -> str:
    tip, rotation = root + branch, np.exp(0.6j)
    subtrees = (
        _draw_tree(tip, 0.72 * branch * t, depth - 1) for t in (rotation, 1 / rotation) if depth
    )
    return _format_path([root, tip], closed=False) + "".join(subtrees)


def _draw_filled_stimuli() -> dict[str, str]:
    vertices = -21j * np.exp(_TWO_PI_I * np.arange(3) / 3)
    arms, arc = np.array([0, 26, -26, 26j, -26j]), np.exp(_TWO_PI_I * np.linspace(0.17, 0.83, 40))
    squares = (18 * complex(x - 1.5, y - 1.5) for x in range(4) for y in range(4) if (x + y) % 2)
    return {
        "triangles": "".join(
            _draw_polygon(z + 8j, 10.5, 3) for z in _generate_fractal_centres(vertices, 1 / 2, 2)
        ),
        "snowflake": _draw_koch_snowflake(),
        "cross": "".join(
            _draw_polygon(z, 6.3, 4, 0.5) for z in _generate_fractal_centres(arms, 1 / 3, 2)
        ),
        "chequers": "".join(_draw_polygon(z, 12.7, 4, 0.5) for z in squares),
        "dots": "".join(_draw_polygon(z, 8) for z in 30 * np.exp(_TWO_PI_I * np.arange(7) / 7)),
        "moon": _format_path(
            [*(38 * arc + 8), *(8 + 18.3 - (18.3 - 38 * arc.real) * 0.45 + 38j * arc.imag)[::-1]]
        ),
    }


def _draw_outlined_stimuli() -> dict[str, str]:
    t = np.linspace(0, 1, 120)
    wave = 76 * t - 38 + 6j * np.sin(5 * np.pi * t)
    rays = np.exp(_TWO_PI_I * np.arange(12) / 12)
    return {
        "rings": "".join(_draw_polygon(0, radius) for radius in (10, 24, 38)),
        "hourglass": _format_path([-28 - 36j, 28 - 36j, -28 + 36j, 28 + 36j]),
        "waves": "".join(_format_path(wave + 22j * k, closed=False) for k in (-1, 0, 1)),
        "tree": _draw_tree(),
        "sun": "".join(_format_path([16 * z, 39 * z], closed=False) for z in rays),
        "ladder": "".join(_format_path([x - 38j, x + 38j], closed=False) for x in (-18, 18))
        + "".join(_format_path([y * 1j - 18, y * 1j + 18], closed=False) for y in (-26, -9, 9, 26)),
    }


FILLED, OUTLINED = _draw_filled_stimuli(), _draw_outlined_stimuli()
STIMULI = (*FILLED, *OUTLINED)
