"""The nodes' own disks, and the way of files from them to a commit and back."""
