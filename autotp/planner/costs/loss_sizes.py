"""The sizes that the fused loss keeps to, and from which the cost model predicts its memory."""

CHUNK_BYTES = 64 * 2**20  # of logits in a chunk of the tokens
NARROW_SUMS = 8  # how many chunks' weight gradients may be added in bfloat16; that doubles the error of one rounding
