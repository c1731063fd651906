"""The pages of sliding-window layers. A sequence lets go of those behind its window."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from appliance.kv_cache.radix_tree import Node
from appliance.protocol.plan import NULL_PAGE, PAGE_SIZE, pages_for


@dataclass(slots=True)
class WindowLease:
    first: int  # Where `pages` begin in the sequence.
    pages: list[int]
    copy: tuple[int, int] | None = None

    @property
    def end(self) -> int:
        return self.first + len(self.pages)

    def page_at(self, index: int) -> int:
        return self.pages[index - self.first] if index >= self.first else NULL_PAGE


def least_pages(window: int) -> int:
    """What one sequence needs at its admission: the window behind it, and as much ahead."""
    return 2 * (pages_for(window) + 2)


class WindowPool:
    """A page is free, held, or evictable. Evicted, it leaves its node in the tree."""

    def __init__(self, pages: int, window: int, below: int = 0) -> None:
        self.size = pages
        self._window = window
        self._numbers = range(below + 1, below + pages + 1)
        self._free = list(reversed(self._numbers))
        self._holders: Counter[int] = Counter()
        self._nodes: dict[int, Node] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Least recently used first.

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    def usable(self, is_present: Iterable[bool], matched: int) -> int:
        """The most of `matched` tokens after which the whole window is there, page for page."""
        best = present_from = 0
        for index, is_there in enumerate(is_present):
            length = min((index + 1) * PAGE_SIZE, matched)
            if not is_there:
                present_from = index + 1
            elif present_from <= self._first_seen(length):
                best = length
        return best

    def acquire(
        self, nodes: list[Node], reused: int, tokens: int, spare: int
    ) -> WindowLease | None:
        """The window before `reused`, and room for as much of the prompt after it.

        Pages past `nodes` are fresh, for the caller to restore.
        """
        first = self._first_seen(reused)
        whole = max(min(reused // PAGE_SIZE, len(nodes)), first)
        shared = [node.window_page for node in nodes[first:whole]]
        needed = pages_for(min(tokens, reused + self._window)) - whole
        if needed + sum(page in self._evictable for page in shared) + spare > self.available:
            return None
        for page in shared:
            self._hold(page)
        source = nodes[whole].window_page if reused % PAGE_SIZE else NULL_PAGE
        if source in self._evictable:
            self._evictable.move_to_end(source)
        fresh = [self._take() for _ in range(needed)]
        return WindowLease(first, shared + fresh, (source, fresh[0]) if source else None)

    def extend(self, lease: WindowLease, tokens: int) -> list[int]:
        """Adds pages until it has room for `tokens`, or there are no more. Returns them."""
        fresh = [self._take() for _ in range(min(pages_for(tokens) - lease.end, self.available))]
        lease.pages += fresh
        return fresh

    def slide(self, lease: WindowLease, computed: int) -> None:
        """One page more is kept, for a next turn that differs from this one's last tokens."""
        self._drop(lease, self._first_seen(computed - PAGE_SIZE) - lease.first)

    def release(self, lease: WindowLease) -> None:
        self._drop(lease, len(lease.pages))

    def publish(self, lease: WindowLease, index: int, node: Node) -> None:
        if index >= lease.first and node.window_page == NULL_PAGE:
            node.window_page = lease.pages[index - lease.first]
            self._nodes[node.window_page] = node

    def forget(self, node: Node) -> None:
        """It has left the tree."""
        page, node.window_page = node.window_page, NULL_PAGE
        self._nodes.pop(page, None)
        if page in self._evictable:
            del self._evictable[page]
            self._free.append(page)

    def check(self, leases: Iterable[WindowLease], tree: Iterable[Node]) -> None:
        assert self._holders == Counter(page for lease in leases for page in lease.pages)
        assert self._nodes == {node.window_page: node for node in tree if node.window_page}
        assert self._evictable.keys() == self._nodes.keys() - self._holders.keys()
        owned = [*self._free, *self._holders, *self._evictable]
        assert sorted(owned) == list(self._numbers), "a window's page leaked"

    def _first_seen(self, position: int) -> int:
        return max(position + 1 - self._window, 0) // PAGE_SIZE

    def _hold(self, page: int) -> None:
        self._evictable.pop(page, None)
        self._holders[page] += 1

    def _drop(self, lease: WindowLease, count: int) -> None:
        for _ in range(count):
            page, lease.first = lease.pages.pop(0), lease.first + 1
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._nodes:
                    self._evictable[page] = None
                else:
                    self._free.append(page)

    def _take(self) -> int:
        if not self._free:
            self.forget(self._nodes[next(iter(self._evictable))])
        self._hold(page := self._free.pop())
        return page
