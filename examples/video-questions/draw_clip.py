"""Draws clip.mp4: two seconds of a red ball that rolls over grass."""

import av
from PIL import Image, ImageDraw

FPS = 10

with av.open("clip.mp4", "w") as clip:
    stream = clip.add_stream("libx264", rate=FPS, width=512, height=384)
    for index in range(2 * FPS):
        frame = Image.new("RGB", (512, 384), "skyblue")
        pen = ImageDraw.Draw(frame)
        pen.rectangle((0, 280, 512, 384), "forestgreen")
        pen.circle((80 + 18 * index, 230), 60, "red")
        clip.mux(stream.encode(av.VideoFrame.from_image(frame)))
    clip.mux(stream.encode())
