"""The operations on kernels in Triton's language. Import its modules only where `triton_problem` is None."""
