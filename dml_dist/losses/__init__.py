"""Our own losses. Each file holds one, from its signature to its formula."""
