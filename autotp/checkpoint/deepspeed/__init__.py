"""Reading the checkpoints that DeepSpeed wrote."""
