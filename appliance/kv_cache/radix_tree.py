"""A radix tree of token prefixes, with one node for each KV page."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import NamedTuple

from appliance.protocol.plan import NULL_PAGE, PAGE_SIZE
from appliance.protocol.request import Identity

Tokens = tuple[int, ...]
_by_tokens = attrgetter("tokens")


class PrefixKey(NamedTuple):
    """All of a sequence that decides its KV, and so what the prefix cache looks up."""

    identity: Identity
    tokens: list[int]
    media_hashes: dict[int, int]  # By position. Each replaces the first token of a media item.

    def between(self, start: int, stop: int) -> Tokens:
        """The tokens at these positions, as the tree stores them."""
        tokens = self.tokens[start:stop]
        if not self.media_hashes:
            return tuple(tokens)
        return tuple(map(self.media_hashes.get, range(start, stop), tokens))

    def by_page(self, start: int, stop: int) -> list[Tokens]:
        """The same tokens, cut into pages."""
        tokens = self.between(start, stop)
        return [tokens[at : at + PAGE_SIZE] for at in range(0, len(tokens), PAGE_SIZE)]


class Node:
    """Up to one page of tokens, and the pages that hold their KV.

    A node that is not full is always a leaf.
    """

    __slots__ = ("block_hash", "children", "pages", "parent", "ref_count", "tokens")

    def __init__(self, parent: "Node | Identity", tokens: Tokens, num_groups: int) -> None:
        self.parent = parent  # A root has its identity here.
        self.tokens = tokens
        self.pages = [NULL_PAGE] * num_groups  # By cache group; the null page if it has none.
        self.block_hash = b""  # Of a full page, if anybody outside the device needs it.
        self.ref_count = 1  # The running sequences that hold it. The first is the one that adds it.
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


class RadixTree:
    """The cached prefixes, under one root for each identity that has any."""

    def __init__(self, num_groups: int) -> None:
        self._num_groups = num_groups
        self._roots: dict[Identity, Node] = {}

    def __bool__(self) -> bool:
        return bool(self._roots)

    def __iter__(self) -> Iterator[Node]:
        return _descendants(list(self._roots.values()))

    def root(self, identity: Identity) -> Node:
        """The identity's root. A new one joins the tree only when it gets a child."""
        return self._roots.get(identity) or Node(identity, (), self._num_groups)

    def match(self, key: PrefixKey, max_tokens: int) -> tuple[list[Node], int]:
        """The nodes of the longest stored prefix, and its length, which may end inside the last."""
        nodes: list[Node] = []
        length = 0
        parent = self.root(key.identity)
        for start in range(0, max_tokens, PAGE_SIZE):
            child, shared = parent.nearest(key.between(start, min(start + PAGE_SIZE, max_tokens)))
            if child:
                nodes.append(child)
                length += shared
                parent = child
            if shared < PAGE_SIZE:
                break
        return nodes, length

    def attach(self, parent: Node, pages_of_tokens: list[Tokens]) -> list[Node]:
        """Adds a branch below `parent`, and returns its nodes."""
        node = Node(parent, pages_of_tokens[0], self._num_groups)
        parent.children.insert(bisect_left(parent.children, node.tokens, key=_by_tokens), node)
        if isinstance(parent.parent, Identity):
            self._roots[parent.parent] = parent
        branch = [node]
        for tokens in pages_of_tokens[1:]:
            child = Node(node, tokens, self._num_groups)
            node.children.append(child)
            branch.append(child)
            node = child
        return branch

    def detach(self, leaf: Node) -> None:
        parent = leaf.parent
        assert isinstance(parent, Node) and not leaf.children
        del parent.children[bisect_left(parent.children, leaf.tokens, key=_by_tokens)]
        if isinstance(parent.parent, Identity) and not parent.children:
            del self._roots[parent.parent]

    def remove_identities(self, is_chosen: Callable[[Identity], bool]) -> list[Node]:
        """Removes all nodes of some identities, and returns them, parents first."""
        identities = list(filter(is_chosen, self._roots))
        return list(_descendants([self._roots.pop(identity) for identity in identities]))


def _shared_length(left: Tokens, right: Tokens) -> int:
    for index, (a, b) in enumerate(zip(left, right, strict=False)):
        if a != b:
            return index
    return min(len(left), len(right))


def _descendants(pending: list[Node]) -> Iterator[Node]:
    while pending:
        children = pending.pop().children
        yield from children
        pending += children
