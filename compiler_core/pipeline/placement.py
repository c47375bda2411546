"""Gives each operation of a traced step its piece, so that little has to pass between stages."""

import collections
from collections.abc import Iterable
from typing import Any

from torch import fx

from ipukeras.compiler_core.jit.passes.aliases import is_view, memory_of
from ipukeras.compiler_core.jit.passes.editing import aten, calls, replace

# Dropped if nothing uses them. Other operators may change an argument without declaring it.
_REMOVABLE = {
    *(aten.clone.default, aten._to_copy.default, aten.add.Tensor, aten.stack.default),
    *(aten.zeros.default, aten.new_empty_strided.default, aten.embedding_dense_backward.default),
}


def is_look_up(node: fx.Node) -> bool:
    """Whether it spreads the gradients of a few rows over a whole table of zeros."""
    return node.target is aten.embedding_dense_backward.default and not node.args[4]


class Placement:
    """Pieces are numbered in the order in which one micro-batch meets them."""

    def __init__(self, graph: fx.Graph, beacon: fx.Node, stages: int, trains: bool) -> None:
        self.graph, self.stages = graph, stages
        self.count = stages * (2 if trains else 1)
        self.piece: dict[fx.Node, int] = {}
        self._ends: list[fx.Node] = []
        for node in calls(graph, aten.alias.default):  # a `detach`
            replace(node, node.all_input_nodes[0])
        for node in graph.nodes:
            if node.op != "call_function":
                continue
            if beacon in node.all_input_nodes:
                self._ends.append(node)
            elif len(self._ends) < self.count:
                self.piece[node] = len(self._ends)
            else:  # what follows the step, such as gathering its results, goes to its inputs
                inputs = node.all_input_nodes
                self.piece[node] = max((self.piece.get(each, 0) for each in inputs), default=0)
        assert len(self._ends) == self.count, "a boundary was not visited"

    def stage_of(self, piece: int) -> int:
        return piece if piece < self.stages else 2 * self.stages - 1 - piece

    def stage(self, node: fx.Node) -> int:
        """Inputs count as the first stage's."""
        return self.stage_of(self.piece.get(node, 0))

    def _users_by_piece(self, node: fx.Node) -> dict[int, list[fx.Node]]:
        users = collections.defaultdict(list)
        for user in sorted(user for user in node.users if user in self.piece):
            users[self.piece[user]].append(user)
        return users

    def _copy(self, node: fx.Node, before: fx.Node, piece: int) -> fx.Node:
        with self.graph.inserting_before(before):
            copy = self.graph.node_copy(node)
        self.piece[copy] = piece
        return copy

    def repeat_cheap_work(self, parameters: set[fx.Node]) -> None:
        """Casts of weights happen where they are used, and backward passes make their own views.

        So no weight is sent, and no copy of one is kept for each micro-batch in flight.
        """
        for node in reversed([node for node in self.graph.nodes if node in self.piece]):
            is_cast = node.target is aten._to_copy.default and node.args[0] in parameters
            if not (is_cast or is_view(node)):
                continue
            base: Any = memory_of(node)
            is_weight = base in parameters or (
                base.target is aten._to_copy.default and base.args[0] in parameters
            )
            for piece, users in self._users_by_piece(node).items():
                if piece != self.piece[node] and (
                    is_weight or self.stage_of(piece) == self.stage(node)
                ):
                    copy = self._copy(node, users[0], piece)
                    for user in users:
                        user.replace_input_with(node, copy)

    def keep_for_backward(self, buffers: set[fx.Node]) -> None:
        """Copies what a backward pass reads of `buffers`: later micro-batches change them first."""
        for node in [node for node in self.graph.nodes if memory_of(node) in buffers]:
            for piece, users in self._users_by_piece(node).items():
                if piece < self.stages or self.piece.get(node, 0) >= self.stages:
                    continue
                stage = self.stage_of(piece)
                with self.graph.inserting_before(self._ends[stage]):
                    copy = self.graph.call_function(aten.clone.default, (node,))
                copy.meta, self.piece[copy] = node.meta, stage
                for user in users:
                    user.replace_input_with(node, copy)

    def terms(self, node: fx.Node) -> list[fx.Node]:
        """Values that add up to the gradient `node`, each where it arises.

        A tied weight's are then added once an update, and not sent with every micro-batch.
        """
        first: Any = node.args[0] if node.args else None
        if node.target is aten.clone.default:
            return self.terms(first)
        if node.target is aten.copy_.default and first.target is aten.new_empty_strided.default:
            return self.terms(node.args[1])  # type: ignore[arg-type]
        if node.target is aten._to_copy.default and first in self.piece:
            return [self._cast(node, term) for term in self.terms(first)]
        if node.target is aten.add.Tensor and not node.kwargs and _have_one_shape(node.args):
            terms = [term for part in node.args for term in self.terms(part)]  # type: ignore[arg-type]
            if any(self.stage(term) != self.stage(node) or is_look_up(term) for term in terms):
                return terms
        return [node]

    def _cast(self, cast: fx.Node, term: fx.Node) -> fx.Node:
        copy = self._copy(cast, cast, self.piece.get(term, 0))
        copy.update_arg(0, term)
        return copy

    def drop_unused(self, results: Iterable[fx.Node]) -> None:
        needed = set(results)
        for node in reversed(self.graph.nodes):
            if node.users or node in needed or node not in self.piece:
                continue
            fills_unused = node.target is aten.copy_.default and (
                node.args[0].target is aten.new_empty_strided.default
                and len(node.args[0].users) == 1
            )
            if node.target in _REMOVABLE or is_view(node) or fills_unused:
                self.graph.erase_node(node)
                del self.piece[node]


def _have_one_shape(arguments: Iterable[Any]) -> bool:
    shapes = {each.meta["val"].shape if isinstance(each, fx.Node) else None for each in arguments}
    return len(shapes) == 1
