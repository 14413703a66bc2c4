"""Reads what users keep on disk: safetensors files, golden files and known findings."""
