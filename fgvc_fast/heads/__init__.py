"""What reads features: the classifier, calibration, `unknown` and suspects. Tensors in, tensors out."""
