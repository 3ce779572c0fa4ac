"""Draws receipt.png: a bakery's receipt."""

from PIL import Image, ImageDraw, ImageFont

TEXT = """\
CORNER BAKERY

Bread   $4.50
Coffee   $3.25

Total   $7.75"""

receipt = Image.new("RGB", (512, 512), "white")
ImageDraw.Draw(receipt).text((60, 80), TEXT, "black", ImageFont.load_default(44), spacing=16)
receipt.save("receipt.png")
