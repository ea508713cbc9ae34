"""Tensors of whole shape that hold only this rank's part, inside forward.

Note: the subclasses of ``torch.Tensor``
----------------------------------------
A model's code and a script both expect whole tensors. These ten classes stand in for them.

Inside a forward:

- ``SplitTensor`` (``split_tensor.py``) is an activation or a weight of which this rank holds a part. Its
  ``Distribution`` says which part: tp's piece, a slice or a stripe of the tokens, or the tokens that are computed.
  A region returns one, the next region takes it apart again, and uncompiled code in
  between runs on it one op at a time. It does not outlive the forward, except in a key-value cache.
- ``Blank`` (``blank.py``) has a shape and a type, and no values. It carries a place in the autograd graph through code
  that only casts it, and it is what forward gets for experts' weights outside their module.

Results of a forward that the script may never read:

- ``Postponed`` (``outputs.py``) is their common base. Any op first calls ``read`` and then runs on what that gives.
  A pipeline uses it as it is, also for the handles that stand for results inside a forward.
- ``Deferred`` (``outputs.py``) is a split output that is gathered at its first use.
- ``Logits`` (``loss/logits.py``) is the output of a head. A loss is taken from it without computing it in full.

Between forwards:

- ``WholeTensor`` (``parameters/whole_tensor.py``) is a gradient, an optimizer's state, or a view or a result of those
  or of parameters. It holds a shard, and gathers only what an op needs.
- ``WholeParameter`` (``parameters/whole_parameter.py``) is the model's own parameter, made such a tensor in place.
- ``Master`` (``zero/weight.py``) is the shard behind a parameter, where ZeRO computes with a copy of it.

On the way to and from other libraries:

- ``Lazy`` (``huggingface/lazy.py``) is a tensor of a file that has not been read. It records how transformers would
  rename, cut and join it, so that each rank can read only its own shard.
- ``_Matrix`` (``frontends/trainer/trl_vllm.py``) is a weight that is gathered when trl sends it to vLLM.
"""
