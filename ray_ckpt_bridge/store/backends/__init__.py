"""Each kind of storage behind one contract, and the way from a URI or a filesystem to one."""
