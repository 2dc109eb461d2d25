"""The transforms of `data_transform.py`."""

import random

import meter
from PIL import ImageFilter


class RandomCrop:
    def __init__(self, side):
        self.side = side

    def __call__(self, image):
        left, top = (random.randrange(size - self.side) for size in image.size)
        return image.crop((left, top, left + self.side, top + self.side))


class Denoise:
    def __call__(self, image):
        with meter.timed():
            image = image.filter(ImageFilter.MedianFilter(3))  # costly
        return image
