"""What a running model needs of kernel functions, beyond the ops that the planner has made of them."""
