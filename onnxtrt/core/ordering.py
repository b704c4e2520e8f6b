"""Sorting the nodes of a graph so that producers come before consumers."""

import heapq
from collections.abc import Sequence, Set


def topological_order(sources: Sequence[Set[int]]) -> list[int]:
    """`sources[i]` has the nodes that node i reads from. The present order is kept wherever it is free.

    The nodes on or behind a cycle are missing from the result.
    """
    users: list[list[int]] = [[] for _ in sources]
    for index, needed in enumerate(sources):
        for source in needed:
            users[source].append(index)
    waiting = [len(needed) for needed in sources]
    ready, order = [index for index, count in enumerate(waiting) if not count], []
    while ready:
        order.append(index := heapq.heappop(ready))
        for user in users[index]:
            waiting[user] -= 1
            if not waiting[user]:
                heapq.heappush(ready, user)
    return order
