"""From a 1080p frame to a normalised NCHW input, beside OpenCV on one thread."""

from importlib.metadata import version

import numpy as np

from benchmarks.race import header, race, row

MEAN, SCALE = (123.7, 116.3, 103.5), 1 / 58
FRAMES = {"bgr": (1080, 1920, 3), "nv21": (1620, 1920)}


def ours(source, side):
    from mnnconv.image import transform

    options = {"source": source, "target": "rgb", "size": (side, side), "mean": MEAN, "scale": SCALE}
    return lambda inputs: [transform(inputs["frame"], **options)]


def opencv(source, side, blob):
    """Its own one-call helper, or separate calls in the cheapest order."""
    import cv2

    cv2.setNumThreads(1)
    result = np.empty((1, 3, side, side), np.float32)

    def run(inputs):
        frame = inputs["frame"] if source == "bgr" else cv2.cvtColor(inputs["frame"], cv2.COLOR_YUV2BGR_NV21)
        if blob:
            return [cv2.dnn.blobFromImage(frame, SCALE, (side, side), MEAN, swapRB=True)]
        for plane, mean, output in zip(cv2.split(cv2.resize(frame, (side, side)))[::-1], MEAN, result[0], strict=True):
            cv2.addWeighted(plane, SCALE, plane, 0, -mean * SCALE, output, cv2.CV_32F)
        return [result]

    return run


def main():
    opencv_title = f"OpenCV {version('opencv-python-headless')}, ms"
    header("Frame", "Result", opencv_title, "mnnconv, ms", "Speed over OpenCV")
    for source, shape in FRAMES.items():
        frame = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        for side in (224, 640):
            contenders = {blob: (opencv, source, side, blob) for blob in (False, True)} | {"ours": (ours, source, side)}
            # OpenCV rounds to 8 bits after resizing, which alone is an error of 1e-2 on noise.
            *theirs, mine = race(contenders, {"frame": frame}, seconds=1, tolerance=2e-2).values()
            row(source.upper(), f"{side}x{side}", min(theirs), mine, min(theirs) / mine)


if __name__ == "__main__":
    main()
