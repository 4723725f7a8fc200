"""A pretrained model's frozen features, as one more expert beside the CNN."""
