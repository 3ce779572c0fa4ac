"""The vocabulary that every layer shares. Standard library only: it also runs beside users' code."""
