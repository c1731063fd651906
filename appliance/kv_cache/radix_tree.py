"""A radix tree of token prefixes whose edges are KV pages."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from operator import attrgetter

from appliance.protocol.plan import NULL_PAGE
from appliance.protocol.request import Identity

Tokens = tuple[int, ...]
_by_tokens = attrgetter("tokens")


class Node:
    """A page and the tokens whose KV it holds. One that is not full is a leaf."""

    __slots__ = ("children", "digest", "holders", "page", "parent", "tokens", "window_page")

    def __init__(self, parent: "Node | Identity", tokens: Tokens, page: int, holders: int) -> None:
        self.parent = parent  # A root has its identity here.
        self.tokens = tokens
        self.page = page
        self.window_page = NULL_PAGE  # Of windowed layers, while it lasts.
        self.digest = b""  # Of a full page, if anybody outside the device needs it.
        self.holders = holders
        self.children: list[Node] = []  # Sorted, so that the closest match is a neighbour.

    def nearest(self, tokens: Tokens) -> tuple["Node | None", int]:
        """The child that shares the longest prefix with `tokens`, and that prefix's length."""
        at = bisect_left(self.children, tokens, key=_by_tokens)
        if at < len(self.children) and self.children[at].tokens == tokens:
            return self.children[at], len(tokens)
        best, longest = None, 0
        for child in self.children[max(at - 1, 0) : at + 1]:
            shared = _shared_length(child.tokens, tokens)
            if shared > longest:
                best, longest = child, shared
        return best, longest


def _shared_length(left: Tokens, right: Tokens) -> int:
    for index, (a, b) in enumerate(zip(left, right, strict=False)):
        if a != b:
            return index
    return min(len(left), len(right))


class RadixTree:
    """One root for each identity that has a page in the cache."""

    def __init__(self) -> None:
        self._roots: dict[Identity, Node] = {}

    def root(self, identity: Identity) -> Node:
        """The identity's root. A new one joins the tree only when it gets a child."""
        return self._roots.get(identity) or Node(identity, (), NULL_PAGE, 0)

    def attach(self, parent: Node, chunks: list[Tokens], pages: list[int]) -> list[Node]:
        """A new branch, each of whose nodes has one holder."""
        nodes = [node := Node(parent, chunks[0], pages[0], 1)]
        parent.children.insert(bisect_left(parent.children, chunks[0], key=_by_tokens), node)
        if isinstance(parent.parent, Identity):
            self._roots[parent.parent] = parent
        for tokens, page in zip(chunks[1:], pages[1:], strict=False):
            node.children.append(node := Node(node, tokens, page, 1))
            nodes.append(node)
        return nodes

    def detach(self, leaf: Node) -> None:
        parent = leaf.parent
        assert isinstance(parent, Node) and not leaf.children
        del parent.children[bisect_left(parent.children, leaf.tokens, key=_by_tokens)]
        if isinstance(parent.parent, Identity) and not parent.children:
            del self._roots[parent.parent]

    def cut(self, chosen: Callable[[Identity], bool]) -> list[Node]:
        """Removes the nodes of some identities, and returns them."""
        identities = list(filter(chosen, self._roots))
        return list(_below([self._roots.pop(identity) for identity in identities]))

    def __bool__(self) -> bool:
        return bool(self._roots)

    def __iter__(self) -> Iterator[Node]:
        return _below(list(self._roots.values()))


def _below(pending: list[Node]) -> Iterator[Node]:
    while pending:
        children = pending.pop().children
        yield from children
        pending += children
