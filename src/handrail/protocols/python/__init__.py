"""The arguments and results of `handrail.Model`, translated to and from core."""
