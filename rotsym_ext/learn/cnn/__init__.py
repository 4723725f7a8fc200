"""The convolutional classifier: its estimator, network, training recipe and explanations."""
