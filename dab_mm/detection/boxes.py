"""How boxes are written: `boxes` are normalised (cx, cy, w, h), `corners` are (x1, y1, x2, y2)."""

from mmdet.structures import DetDataSample


def box_scale(sample: DetDataSample) -> list[int]:
    """The four factors that take a normalised box to the pixels of the sample's input."""
    height, width = sample.img_shape[:2]
    return [width, height, width, height]
