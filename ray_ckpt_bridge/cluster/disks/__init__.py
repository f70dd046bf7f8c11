"""The nodes' own disks, and the transfers between them and the store."""
