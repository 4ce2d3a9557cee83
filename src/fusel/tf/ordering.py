"""The order of a graph's nodes and the loop frames that they run in."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

from fusel.errors import VerifyError
from fusel.hlo.module import post_order
from fusel.tf.graph import Function, Node
from fusel.tf.operations import ENTER, EXIT, MERGE, NEXT_ITERATION

Item = TypeVar("Item", bound=Hashable)
Frame = tuple[str, ...]  # The names of the loops around a node, outermost first.

_LONGEST_DRAWN = 12
_FRAME_OPS = ENTER | EXIT | NEXT_ITERATION


class CycleError(VerifyError):
    def __init__(self, path: list[str]) -> None:
        self.path = draw_path(path)
        super().__init__(f"the graph has a cycle that is not a loop's back edge: {self.path}")


def draw_path(names: list[str]) -> str:
    if len(names) > _LONGEST_DRAWN:
        half = _LONGEST_DRAWN // 2
        names = [*names[:half], f"({len(names) - 2 * half} more)", *names[-half:]]
    return " -> ".join(names)


def sort_topologically(
    starts: Iterable[Item], predecessors: Callable[[Item], Iterable[Item]], name: Callable[[Item], str]
) -> list[Item]:
    """All that `starts` reach, each after its predecessors. A cycle is a `CycleError`."""

    def refuse(cycle: list[Item]) -> None:
        raise CycleError([name(item) for item in cycle])

    return post_order(starts, predecessors, refuse)


def is_back_edge(source: Node, target: Node) -> bool:
    return target.op in MERGE and source.op in NEXT_ITERATION


def needed_nodes(nodes: Mapping[str, Node], roots: Iterable[Node]) -> dict[str, Node]:
    """What `roots` need, in the order that `Function` promises."""
    starts, needed = list(roots), dict[str, Node]()

    def waits_for(node: Node) -> list[Node]:
        sources = [nodes[name] for name in node.predecessors if name not in needed]
        if node.op not in MERGE:
            return sources
        starts.extend(source for source in sources if is_back_edge(source, node))
        return [source for source in sources if not is_back_edge(source, node)]

    for root in starts:
        if all(map(needed.__contains__, root.predecessors)):
            needed[root.name] = root
        else:
            needed.update((node.name, node) for node in sort_topologically([root], waits_for, _name))
    return needed


def _name(node: Node) -> str:
    return node.name


def output_frames(function: Function) -> dict[str, Frame]:
    """The frame that each node's outputs are in: the inner one for an Enter, the outer one for an Exit."""
    if _FRAME_OPS.isdisjoint(node.op for node in function.nodes.values()):
        return dict.fromkeys(function.nodes, ())
    frames: dict[str, Frame] = {}
    for node in function.nodes.values():
        frame = next((frames[name] for name in node.predecessors if name in frames), ())
        if node.op in ENTER:
            name = node.attrs.get("frame_name")
            if not isinstance(name, bytes):
                raise VerifyError(f"{node} has no frame_name")
            frame = (*frame, name.decode(errors="replace"))
        elif node.op in EXIT or node.op in NEXT_ITERATION:
            if not frame:
                raise VerifyError(f"{node} is outside any loop")
            frame = frame[:-1] if node.op in EXIT else frame
        frames[node.name] = frame
    for node in function.nodes.values():
        found = {frames[name]: name for name in node.predecessors}
        if len(found) > 1:
            first, second, *_ = found.values()
            raise VerifyError(f"{node} takes '{first}' and '{second}', which are in different loop frames")
    for result in function.results:
        if frames[result.name]:
            raise VerifyError(f"'{result.inputs[0]}' is inside a loop, so it cannot be fetched")
    return frames
