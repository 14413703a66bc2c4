"""Runs the suites in pytest, and their ranks. Only the suites in this project build on it."""
