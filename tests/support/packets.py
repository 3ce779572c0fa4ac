"""Reads packets as an event loop does."""

from handrail.supervisor.packets import PacketSplitter


def split(pieces, splitter=None):
    splitter, values = splitter or PacketSplitter(), []
    for piece in pieces:
        while piece:
            room = splitter.room()
            count = min(len(room), len(piece))
            room[:count], piece = piece[:count], piece[count:]
            values += splitter.split(count)
    return values
