"""Any layer's rules for jets, from its `jvp`, `backward` and `backward_jvp`.

With `a'` and `a''` the layer's derivatives by `x`, and `i` and `j` two directions:

    a_i  = a' x_i
    a_ij = a' x_ij + a'' x_i x_j          the change of `jvp` along j

The backward rule is the product rule on these two lines. It has a third derivative, which is the
change of `backward_jvp` along j. Dual numbers find both changes.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ..backend import Array, Workspace, add
from ..backprop import Jet, LayerCache, Outer, Pairs

if TYPE_CHECKING:
    from .bound import BoundLayer


def parts_of(jet: Jet, pairs: Pairs) -> Iterator[tuple[int, tuple[int, int] | None]]:
    """The place of each derivative in a jet, with its pair if it is a second one."""
    return enumerate([None] * (len(jet) - 1 - len(pairs)) + list(pairs), 1)


class JetRules:
    """A layer's forward and backward rules, where `a`, `grad_a` and `grad_x` are jets.

    Its cache saves the layer's own cache, the jet of `x`, and the pairs.
    """

    def __init__(self, layer: "BoundLayer") -> None:
        self.layer, self.start, self.size = layer, layer.start, layer.size

    def forward(
        self, work: Workspace, cache: LayerCache, dx: Sequence[Array], pairs: Pairs
    ) -> LayerCache:
        layer, x, a = self.layer, [None, *dx], [cache.a]
        for c, pair in parts_of(x, pairs):
            method, along = ("d_jvp", (*pair, c)) if pair else ("jvp", (c,))
            changes = layer.unchanged(work), *(x[each] for each in along)
            a.append(layer.push(work, cache, method, ("jet", c), *changes))
        return cache._replace(layer=self, a=a, saved=(cache, x, pairs))

    def _terms(self, work: Workspace, cache: LayerCache, grad_a: Jet) -> Iterator[tuple[Any, ...]]:
        """A place in `grad_x`, and a method with its arguments, which gives a term of it.

        Those of the value's place have the terms of the parameters' gradient too.
        """
        (_, x, pairs), unchanged = cache.saved, self.layer.unchanged(work)
        yield from ((c, "backward", grad) for c, grad in enumerate(grad_a))
        for c, pair in parts_of(x, pairs):
            if pair is None:
                yield 0, "backward_jvp", grad_a[c], unchanged, x[c]
                continue
            i, j = pair
            yield 0, "d_backward_jvp", grad_a[c], unchanged, x[i], x[j], x[c]
            yield i, "backward_jvp", grad_a[c], unchanged, x[j]
            yield j, "backward_jvp", grad_a[c], unchanged, x[i]

    def delta(self, work: Workspace, cache: LayerCache, grad_a: Jet) -> Any:
        totals: list[Sequence[Array]] = []  # Each has `grad_x`, and the first any block too.
        for c, method, *given in self._terms(work, cache, grad_a):
            name = ("jet's grad", c) if c == len(totals) else "term"
            found = self.layer.pull(work, cache.saved[0], method, name, *given)[: 1 if c else 2]
            if c == len(totals):
                totals.append(found)
            else:
                totals[c] = [
                    work.fuse(add)(*each)[0] for each in zip(totals[c], found, strict=True)
                ]
        return grad_a, [each[0] for each in totals], *totals[0][1:]

    def grad_x(self, work: Workspace, cache: LayerCache, delta: Any) -> Jet:
        return list(delta[1])

    def grad_params(
        self, work: Workspace, cache: LayerCache, delta: Any, flat: Array
    ) -> list[Array]:
        return self.layer.grad_params(work, cache.saved[0], delta, flat)

    def outers(self, work: Workspace, cache: LayerCache, delta: Any) -> list[Outer]:
        calls = (call for c, *call in self._terms(work, cache, delta[0]) if c == 0)
        return [a for call in calls for a in self.layer.pull_each_row(work, cache.saved[0], *call)]
