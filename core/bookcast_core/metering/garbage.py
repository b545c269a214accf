"""Keeps the garbage collector's pauses short."""

import gc


def collect_young() -> None:
    """Call it often during bulk work, to keep each of the collector's passes short.

    Python starts a pass when objects made outnumber objects freed. So none starts while one epoch is freed and another
    loaded, and the next has millions of young objects to walk.
    """
    if gc.isenabled():
        gc.collect(1)
