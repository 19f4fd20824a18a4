"""Nonlinear programs, solved by IPOPT."""

from octl.nlp.ipopt import Point, Program, Result

__all__ = ["Point", "Program", "Result"]
