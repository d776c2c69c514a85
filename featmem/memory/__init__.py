"""Records and models over the vault: READ, WRITE and ERASE. No torch."""
