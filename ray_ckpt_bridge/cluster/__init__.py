"""Ranks, disks and Ray."""
