"""The pool of KV pages, which doubles as the prefix cache."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from appliance.kv_cache.block_hashes import BlockHashes
from appliance.kv_cache.events import KVCacheEvents
from appliance.kv_cache.groups.sliding_window import WindowLease, WindowPool
from appliance.kv_cache.offload.host_table import Entry
from appliance.kv_cache.radix_tree import Node, RadixTree
from appliance.protocol.plan import NULL_PAGE, PAGE_SIZE, PageMove, pages_for
from appliance.protocol.request import Identity

_CACHED_PER_FREE = 32


@dataclass(slots=True)
class Lease:
    """The pages of one running sequence."""

    identity: Identity
    pages: list[int]
    # The nodes that it holds, from the root down. `path[i].page` is `pages[i]`, unless another
    # sequence published the same tokens first.
    path: list[Node]
    reused: int  # Tokens that came from the cache.
    copy: tuple[int, int] | None  # A partly matched page, and ours that it must be copied to.
    window: WindowLease | None
    media_hashes: dict[int, int]
    chain: BlockHashes | None = None
    restores: Sequence[PageMove] = ()  # What must come from host memory first.
    attn_dp_rank: int = 0
    flushed: bool = False  # Its nodes have left the tree, and it adds no more.

    def private_pages(self) -> list[int]:
        """The pages that no node owns."""
        pairs = zip(self.pages, self.path, strict=False)
        return [page for page, node in pairs if page != node.page] + self.pages[len(self.path) :]


class PagePool:
    """A page is free, lent, private to a lease, or owned by a node; a node is held or evictable."""

    def __init__(
        self,
        pages: int,
        windows: WindowPool | None = None,
        attn_dp_rank: int = 0,
        trail: KVCacheEvents | None = None,
    ) -> None:
        self.size = pages
        self.windows = windows
        self._lane = attn_dp_rank
        self._trail = trail
        self._numbers = range(attn_dp_rank * pages + 1, (attn_dp_rank + 1) * pages + 1)
        self._free = list(reversed(self._numbers))
        self.lent: set[int] = set()
        self._tree = RadixTree()
        # Least recently used first. Whoever holds a node holds its ancestors and lets go of them
        # later, so the first entry is always a leaf.
        self._evictable: OrderedDict[Node, None] = OrderedDict()

    @property
    def evictable(self) -> int:
        return len(self._evictable)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    def acquire(
        self,
        identity: Identity,
        tokens: list[int],
        media_hashes: dict[int, int],
        reusable: int,
        spare: int,
        chain: BlockHashes | None = None,
    ) -> Lease | None:
        """Pages for all of `tokens`, the first `reusable` of which may come from the cache.

        `marks` replace the tokens at some positions. Returns None if that would leave fewer than
        `spare` pages available.
        """
        nodes, reused = self.match(identity, tokens, media_hashes, reusable)
        path = nodes[: reused // PAGE_SIZE]
        needed = pages_for(len(tokens)) - len(path)
        if needed + sum(not node.holders for node in path) + spare > self.available:
            return None
        if saved := self._pin_saved(path, chain, tokens, reusable):
            nodes, reused = path, (len(path) + len(saved)) * PAGE_SIZE
        child, window = nodes[len(path)] if reused % PAGE_SIZE else None, None
        if self.windows and not (window := self.windows.acquire(nodes, reused, len(tokens), spare)):
            return None
        for node in path:
            self._hold(node)
        if child and not child.holders:
            self._evictable.move_to_end(child)
        fresh = self._free[: -needed - 1 : -1]
        del self._free[len(self._free) - len(fresh) :]
        fresh += [self._take() for _ in range(needed - len(fresh))]
        # The copy's source needs no hold: a step makes its copies before it writes anything.
        copy = (child.page, fresh[0]) if child else None
        pages = [node.page for node in path] + fresh
        restores = [
            PageMove(entry.slot, pages[index], window.page_at(index) if window else NULL_PAGE)
            for index, entry in enumerate(saved, len(path))
        ]
        return Lease(
            identity, pages, path, reused, copy, window, media_hashes, chain, restores, self._lane
        )

    def match(
        self, identity: Identity, tokens: list[int], media_hashes: dict[int, int], most: int
    ) -> tuple[list[Node], int]:
        """The nodes of the longest cached prefix, and its length, which may end before the last."""
        nodes, length, parent = [], 0, self._tree.root(identity)
        for start in range(0, most, PAGE_SIZE):
            child, shared = parent.nearest(_chunk(tokens, media_hashes, start, most))
            if child:
                nodes.append(parent := child)
                length += shared
            if shared < PAGE_SIZE:
                break
        if self.windows:
            length = self.windows.usable((n.window_page != NULL_PAGE for n in nodes), length)
        return nodes, length

    def extend(self, lease: Lease) -> int:
        """Adds one of the available pages."""
        lease.pages.append(page := self._take())
        return page

    def evict_ahead(self, count: int) -> None:
        """Until `count` pages are free, at a cost of no more than a small share of the cache."""
        for _ in range(min(count, len(self._evictable) // _CACHED_PER_FREE) - len(self._free)):
            self._free.append(self._evict())

    def lend(self, count: int, kept: int) -> list[int]:
        """All of them or none. A quarter of the pool stays available, and `kept` pages unlent."""
        if self.available - count < self.size // 4 or self.size - len(self.lent) - count < kept:
            return []
        pages = [self._take() for _ in range(count)]
        self.lent.update(pages)
        return pages

    def take_back(self, pages: list[int]) -> None:
        self.lent.difference_update(pages)
        self._free += pages

    def publish(self, lease: Lease, tokens: list[int], count: int) -> None:
        """Lets others reuse the KV of the first `count` tokens, which a retired step wrote."""
        if lease.flushed:
            return
        path = lease.path
        if path and len(path[-1].tokens) < PAGE_SIZE:
            self._detach(path.pop())  # Our own last page, which has grown since.
        parent = path[-1] if path else self._tree.root(lease.identity)
        first, chunks = len(path), _chunks(tokens, lease.media_hashes, len(path) * PAGE_SIZE, count)
        fresh: list[Node] = []
        for index, chunk in enumerate(chunks):
            node, shared = parent.nearest(chunk)
            if node is None or shared < len(chunk):
                fresh = self._tree.attach(parent, chunks[index:], lease.pages[first + index :])
                break
            if len(chunk) < PAGE_SIZE:
                break
            self._hold(node)
            path.append(parent := node)
        known = len(path)
        path += fresh
        if self.windows and lease.window:
            for index in range(first, len(path)):
                self.windows.publish(lease.window, index, path[index])
        digests = lease.chain.of(tokens, count // PAGE_SIZE)[known:] if lease.chain else []
        for node, digest in zip(fresh, digests, strict=False):
            node.digest = digest
        if self._trail:
            self._trail.offer(lease.identity, path[first:])
        if self._trail and (stored := fresh[: len(digests)]):
            self._trail.stored(stored, tokens[known * PAGE_SIZE :][: len(stored) * PAGE_SIZE])

    def release(self, lease: Lease) -> None:
        if self._trail and not lease.flushed:  # A prefix that is in use must not age below.
            self._trail.offer(lease.identity, lease.path)
        self._free += lease.private_pages()
        if self.windows and lease.window:
            self.windows.release(lease.window)
        for node in reversed(lease.path):
            node.holders -= 1
            if not node.holders and lease.flushed:
                self._free.append(node.page)
            elif not node.holders:
                self._evictable[node] = None

    def flush(self, chosen: Callable[[Identity], bool], leases: Iterable[Lease]) -> int:
        """Forgets the prefixes of some identities. Returns their tokens.

        Pages that `leases` hold are freed when the last of them ends.
        """
        nodes = self._tree.cut(chosen)
        for node in nodes:
            if self.windows:
                self.windows.forget(node)
            if not node.holders:
                del self._evictable[node]
                self._free.append(node.page)
        if self._trail:
            self._trail.flushed(nodes, is_all=not self._tree)
        for lease in leases:
            lease.flushed |= chosen(lease.identity)
        return sum(len(node.tokens) for node in nodes)

    def check(self, leases: list[Lease]) -> None:
        """Asserts that, given all live leases, each page has exactly one owner."""
        owned = [*self._free, *self.lent]
        holders: Counter[Node] = Counter()
        for lease in leases:
            owned += lease.private_pages()
            holders.update(lease.path)
        nodes = {*self._tree, *holders}
        owned += [node.page for node in nodes]
        assert sorted(owned) == list(self._numbers), "a page leaked or has two owners"
        assert all(node.holders == holders[node] for node in nodes), "a hold leaked"
        assert set(self._evictable) == {node for node in nodes if not node.holders}
        if self.windows:
            self.windows.check((lease.window for lease in leases if lease.window), self._tree)

    def _pin_saved(
        self, path: list[Node], chain: BlockHashes | None, tokens: list[int], reusable: int
    ) -> list[Entry]:
        """The pages in host memory that go on from `path`."""
        if not (chain and self._trail and self._trail.host is not None):
            return []
        run = self._trail.host.pin_run(chain.of(tokens, reusable // PAGE_SIZE)[len(path) :])
        self._trail.restoring += run
        if self.windows and run:
            present = [n.window_page != NULL_PAGE for n in path] + [e.has_window for e in run]
            usable = self.windows.usable(present, len(present) * PAGE_SIZE) // PAGE_SIZE
            return run[: max(usable - len(path), 0)]
        return run

    def _detach(self, leaf: Node) -> None:
        self._tree.detach(leaf)
        if self._trail:
            self._trail.removed([leaf])
        if self.windows:
            self.windows.forget(leaf)

    def _hold(self, node: Node) -> None:
        if not node.holders:
            self._evictable.pop(node, None)
        node.holders += 1

    def _take(self) -> int:
        return self._free.pop() if self._free else self._evict()

    def _evict(self) -> int:
        leaf, _ = self._evictable.popitem(last=False)
        self._detach(leaf)
        return leaf.page


def _chunk(
    tokens: list[int], media_hashes: dict[int, int], start: int, end: int
) -> tuple[int, ...]:
    chunk = tokens[start : min(start + PAGE_SIZE, end)]
    return tuple(map(media_hashes.get, range(start, end), chunk) if media_hashes else chunk)


def _chunks(
    tokens: list[int], media_hashes: dict[int, int], start: int, end: int
) -> list[tuple[int, ...]]:
    """`_chunk` for each page, at once."""
    span = tuple(
        map(media_hashes.get, range(start, end), tokens[start:end])
        if media_hashes
        else tokens[start:end]
    )
    return [span[at : at + PAGE_SIZE] for at in range(0, len(span), PAGE_SIZE)]
