"""What is particular to CPUs: their primitives, the build to object code, and the driver."""
