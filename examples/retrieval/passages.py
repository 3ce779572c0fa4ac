"""A thousand passages about towns that do not exist, so that no model can know the answers by heart."""

import itertools
import random

STARTS = (
    "Alder Amber Ash Birch Black Bram Cedar Clay Crow Dun Elder Elm Fen Fern Flint Fox Glen Gorse "
    "Hazel Heath Holly Iron Ivy Lark Maple Marsh Moss Nettle Oak Otter Pine Raven Reed Rook "
    "Rowan Sedge Stone Thorn Willow Wren"
)
ENDS = (
    "bank borough bridge brook bury by combe cross dale field ford gate ham "
    "haven hill holm hurst mere mouth ridge stead ton vale wick worth"
)
GOODS = [
    "bells",
    "candles",
    "cheese",
    "cider",
    "clocks",
    "glass",
    "honey",
    "lace",
    "paper",
    "rope",
    "violins",
]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"]


def write_passages():
    chance = random.Random(0)
    return [
        f"{start}{end} was founded in {chance.randrange(1100, 1800)}. It is known for its "
        f"{chance.choice(GOODS)}, and its market is on {chance.choice(DAYS)}."
        for start, end in itertools.product(STARTS.split(), ENDS.split())
    ]
