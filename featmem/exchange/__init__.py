"""Records on their way to and from other sites and other tools."""
