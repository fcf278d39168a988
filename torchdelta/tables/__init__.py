"""Row access to embedding modules, whatever their kind."""
