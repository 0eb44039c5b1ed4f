"""The generation engine. `EngineCore.step` in core.py shows the whole step pipeline.

A request passes through these modules, which have the names and roles of vLLM's:

    engine              the public API, on the caller's thread
    base_engine         loads the model, and prepares, runs and submits requests
    input_processor     validates options, tokenizes and compiles the grammar into a `Request`
    engine_thread       takes requests from other threads, runs steps and delivers chunks
    scheduler           continuous batching with chunked prefill; alone modifies a `SequenceState`
    kv_cache_manager    paged KV cache with prefix caching
    spec_decode         speculative decoding, from n-grams or a draft model
    model_runner        the forward pass
    transformers_runner the same with the modules of transformers
    structured_output   grammar bitmasks and jump-forward decoding
    sampler             sampling and logprobs
    output_processor    detokenization, stop strings and parsing
"""
