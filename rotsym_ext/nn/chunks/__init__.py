"""Running the views in chunks within a memory budget, and the trial runs that show whether a module allows it."""
