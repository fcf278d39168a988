"""What both hooks share: rows out of a live model into a version, and back."""
