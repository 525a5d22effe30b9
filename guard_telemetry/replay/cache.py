"""The KV pool, and the block-aligned radix tree of cached prefixes in it.

No token or block is stored one by one. A node is a range of the blocks of the request that brought
them, so the cost of a request does not depend on its length.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

from guard_telemetry.replay.records import EngineConfig, KvEvent, Request


@dataclass(slots=True, eq=False)
class Node:
    request: Request
    start: int
    end: int
    parent: Node | None = None
    locks: int = 0
    children: dict[Hashable, Node] = field(default_factory=dict)


class PrefixCache:
    """Each block is free, held by one request, or in the tree, where a lock keeps it."""

    def __init__(self, config: EngineConfig) -> None:
        self.root = Node(Request(-1, 0, 0, 0), 0, 0)
        self.free_blocks = config.kv_blocks
        self.evictable_blocks = 0
        self.events: list[KvEvent] = []
        self._block_tokens = config.block_tokens
        self._hash_tokens = config.hash_tokens
        # Least recently used first. A path is unlocked from its end, so the first is always a leaf.
        self._unlocked: OrderedDict[Node, None] = OrderedDict()

    @property
    def available_blocks(self) -> int:
        return self.free_blocks + self.evictable_blocks

    def match(self, request: Request, limit: int) -> tuple[int, int]:
        """How many of the first `limit` blocks are cached, and how many of those are locked."""
        node, matched, locked = self.root, 0, 0
        while matched == node.end and matched < limit:
            child = node.children.get(self.block_key(request, matched))
            if child is None:
                break
            node, matched = child, self._shared_end(child, request, limit)
            if node.locks:
                locked = matched
        return matched, locked

    def lock(self, request: Request, node: Node, limit: int) -> Node:
        """Extend a locked path from `node` over what is cached, up to block `limit`."""
        while node.end < limit:
            child = node.children.get(self.block_key(request, node.end))
            if child is None:
                break
            end = self._shared_end(child, request, limit)
            if not child.locks:
                self.evictable_blocks -= end - child.start
            if end < child.end:
                child = self._split(node, child, end)
            elif not child.locks:
                del self._unlocked[child]
            child.locks += 1
            node = child
        return node

    def store(self, request: Request, node: Node, end: int) -> Node:
        """Move a request's own blocks, from its locked `node` up to `end`, into the tree."""
        held_from = node.end
        node = self.lock(request, node, end)
        self.free_blocks += node.end - held_from  # another request stored the same first
        if node.end == end:
            return node
        self.events.append(KvEvent(True, request, node.end, end))
        if node.request is request and node.locks == 1 and not node.children:
            node.end = end
            return node
        child = Node(request, node.end, end, node, locks=1)
        node.children[self.block_key(request, node.end)] = child
        return child

    def release(self, node: Node, held_blocks: int) -> None:
        """Unlock the path to `node`, and free the blocks that its request held beyond it."""
        self.free_blocks += held_blocks
        while node.parent is not None:
            node.locks -= 1
            if not node.locks:
                self._unlocked[node] = None
                self.evictable_blocks += node.end - node.start
            node = node.parent

    def allocate(self, blocks: int) -> None:
        """Take up to `available_blocks`, evicting from the ends of the stalest prefixes."""
        self.free_blocks -= blocks
        while self.free_blocks < 0:
            leaf = next(iter(self._unlocked))
            evicted = min(-self.free_blocks, leaf.end - leaf.start)
            self.events.append(KvEvent(False, leaf.request, leaf.end - evicted, leaf.end))
            leaf.end -= evicted
            self.free_blocks += evicted
            self.evictable_blocks -= evicted
            if leaf.end == leaf.start:
                assert leaf.parent is not None
                del self._unlocked[leaf]
                del leaf.parent.children[self.block_key(leaf.request, leaf.start)]

    def block_key(self, request: Request, block: int) -> Hashable:
        """Two requests with the same earlier blocks have equal keys if this block is the same."""
        first_token = block * self._block_tokens
        end_token = first_token + self._block_tokens
        end_hash = -(-end_token // self._hash_tokens)
        if end_token > request.input_tokens or end_hash > len(request.hash_ids):
            return request.id
        return request.hash_ids[first_token // self._hash_tokens : end_hash]

    def _shared_end(self, node: Node, request: Request, limit: int) -> int:
        end = min(node.end, limit)
        if node.request is request:
            return end
        ours, theirs = request.hash_ids, node.request.hash_ids
        same = node.start * self._block_tokens // self._hash_tokens
        stop = min(len(ours), len(theirs), -(-end * self._block_tokens // self._hash_tokens))
        while same < stop and ours[same] == theirs[same]:
            same += 1
        tokens = min(same * self._hash_tokens, request.input_tokens, node.request.input_tokens)
        return min(end, tokens // self._block_tokens)

    def _split(self, parent: Node, node: Node, at: int) -> Node:
        """Return the upper part. `node` stays the lower one, since requests point at it."""
        upper = Node(node.request, node.start, at, parent, node.locks)
        parent.children[self.block_key(node.request, node.start)] = upper
        upper.children[self.block_key(node.request, at)] = node
        node.start, node.parent = at, upper
        return upper
