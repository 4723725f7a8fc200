"""Reading a module's forward pass, to find the chain of layers at its start that the kernels can run."""
