"""Running a compiled program: arrays, executables, the cache and the four backends."""
