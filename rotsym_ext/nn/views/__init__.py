"""Running a module on views, with its chain on the kernels, and pooling its outputs over them."""
