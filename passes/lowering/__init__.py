"""Run one op on one rank's pieces, once its strategy is chosen."""
