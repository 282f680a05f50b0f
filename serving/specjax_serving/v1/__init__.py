"""Stubs generated from serving/proto by serving/make_stubs."""
