"""Keeping serving replicas fresh."""
