"""Turns a run into events. It decides no verdict, and never waits to look at a sample."""
