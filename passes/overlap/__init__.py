"""Hide collectives behind computation, and merge what is small."""
