"""What models are fed: arrays, images and calibration samples, given by the user or generated."""
