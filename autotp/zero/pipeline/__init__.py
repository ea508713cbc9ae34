"""What ZeRO does for a pipeline: it adds up the micro-batches, and keeps the stages agreed."""
